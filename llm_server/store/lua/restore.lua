-- Puts back a ticket that Redis lost, or reaped while its process was stalled. No limit is checked.
-- In:  ticket, and engine if it is running
-- A ticket that is there gets back only its grant; one that has a receipt, nothing.
--#include state meter lines dispatch

local ticket = args.ticket
local known = find_ticket(ticket.id)
if known then
  if args.engine and not known.engine then
    leave_line(known)
    take_slots(known, args.engine)
    rank_user(scope(known.user))
    dispatch()
  end
  return finish({})
end
for _, receipt in ipairs(redis.call('LRANGE', prefix .. 'receipts:' .. ticket.user, 0, -1)) do
  if string.find(receipt, ticket.id, 1, true) then return finish({}) end
end

local user = scope(ticket.user)
user.concurrent, user.weight = ticket.limits.concurrent, ticket.weight
ticket.process = caller
reserve(ticket)
if args.engine then take_slots(ticket, args.engine) else join_line(ticket) end
rank_user(user)
dispatch()
return finish({})
