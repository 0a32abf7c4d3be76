-- Puts back a ticket that Redis lost, or reaped while its process was stalled. No limit is checked.
-- In:  ticket; and if it is running, engine, parts, and begun (its first token has come)
-- A ticket that is there gets back only its grant; one that was settled, nothing.

local call = require('call')
local conversations = require('conversations')
local dispatch = require('dispatch')
local lines = require('lines')
local meter = require('meter')
local records = require('records')
local tickets = require('tickets')
local args = call.args

local ticket = records.find_ticket(args.ticket.id)
if ticket and args.engine and not ticket.engine then
  lines.leave(ticket)
  ticket.attempt = args.ticket.attempt
elseif ticket or redis.call('SISMEMBER', call.done_key, args.ticket.id) == 1 then
  return records.finish({})
else
  ticket = args.ticket
  conversations.find_history(ticket)
  tickets.arrive(ticket)
  meter.reserve(ticket)
end
ticket.begun = args.begun
if args.engine then
  tickets.start(ticket, args.engine, args.parts)
else
  lines.join(ticket)
end
lines.rank(records.scope(ticket.user))
dispatch.run()
return records.finish({})
