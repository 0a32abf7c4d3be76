-- Takes a running ticket off its engine, and puts it back in its line.
-- In:  id, attempt (the new one), avoided (engine ids); and next_slice (NextSlice in
--      store/queue.py), if a slice of a list is done
-- After a failure it is not charged, and keeps its place. After a slice it goes to the back.
-- Sent twice, it requeues once.

local dispatch = require('dispatch')
local light = require('light')
local lines = require('lines')
local prices = require('prices')
local records = require('records')
local tickets = require('tickets')
local args = require('call').args

local ticket, slice = records.find_ticket(args.id), args.next_slice
if ticket and ticket.engine and ticket.attempt < args.attempt then
  ticket.failed_on, ticket.attempt = not slice and ticket.engine or nil, args.attempt
  ticket.avoided = args.avoided
  tickets.withdraw(ticket, slice and prices.final(ticket, slice.counts) or 0)
  if slice then
    ticket.earlier, ticket.parts, ticket.size = slice.counts, slice.parts, slice.size
    light.classify(ticket)
    lines.give_place(ticket)
  end
  lines.join(ticket)
  dispatch.run()
elseif ticket and ticket.attempt < args.attempt then -- a move was refused, so it keeps its place
  ticket.attempt = args.attempt
end
return records.finish({})
