-- Puts a running ticket back at its old place in its line, uncharged, after its engine failed.
-- In:  id, attempt (the new one)
-- Sent twice, it requeues once.
--#include state meter lines dispatch

local ticket = find_ticket(args.id)
if ticket and ticket.engine and ticket.attempt < args.attempt then
  ticket.failed_on, ticket.attempt = ticket.engine, args.attempt
  withdraw(ticket, 0)
  join_line(ticket)
  rank_user(scope(ticket.user))
  dispatch()
end
return finish({})
