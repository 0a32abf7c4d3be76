-- Takes a running ticket off its engine, and puts it back in its line.
-- In:  id, attempt (the new one), avoided (engine ids); and next_batch (NextBatch in store/queue.py), if a batch of a list is done
-- After a failure it is not charged, and keeps its place. After a batch it goes to the back.
-- Sent twice, it requeues once.

local dispatch, lines, records, tickets = require('dispatch'), require('lines'), require('records'), require('tickets')
local light, prices, args = require('light'), require('prices'), require('call').args

local ticket, batch = records.find_ticket(args.id), args.next_batch
if ticket and ticket.engine and ticket.attempt < args.attempt then
  ticket.failed_on, ticket.attempt = not batch and ticket.engine or nil, args.attempt
  ticket.avoided = args.avoided
  tickets.withdraw(ticket, batch and prices.final(ticket, batch.counts) or 0)
  if batch then
    ticket.earlier, ticket.parts, ticket.size = batch.counts, batch.parts, batch.size
    light.classify(ticket)
    lines.give_place(ticket)
  end
  lines.join(ticket)
  dispatch.run()
elseif ticket and ticket.attempt < args.attempt then -- a move was refused, so it keeps its place
  ticket.attempt = args.attempt
  records.keep_ticket(ticket)
end
return records.finish({})
