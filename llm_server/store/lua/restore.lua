-- Puts back a ticket that Redis lost, or reaped while its process was stalled. No limit is checked.
-- In:  ticket, and engine if it is running
-- Does nothing if the ticket is there, or has a receipt.
--#include state meter lines dispatch

local ticket = args.ticket
if find_ticket(ticket.id) then return finish({}) end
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
