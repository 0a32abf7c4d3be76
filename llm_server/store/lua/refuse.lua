-- Writes the receipt of a request that was never admitted.
-- In:  user, version; ARGV[4] is the receipt
-- Out: stale, if the caller judged the request by an old record of its key
--#include state receipts

if is_stale(args) then return finish({stale = true}) end
add_receipt(args.user, ARGV[4])
return finish({})
