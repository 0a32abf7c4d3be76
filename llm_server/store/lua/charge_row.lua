-- Books a batch's row that is in its journal on disk, but that Redis has never seen settled.
-- In:  ticket, settlement
-- Sent twice, it books once.

local books = require('books')
local call = require('call')
local meter = require('meter')
local records = require('records')
local ticket, bill = call.args.ticket, call.args.settlement

if books.has_paid(bill) or redis.call('HEXISTS', call.prefix .. 'versions', ticket.user) == 0 then
  return '{}'
end
meter.reserve(ticket)
meter.settle(ticket, bill, true)
books.add_usage(ticket, bill)
books.save()
return records.finish({})
