-- A running ticket's prompt has been read: it is no reader any more, and its size is corrected.
-- In:  id, attempt, prompt (the engine's count; 0 if it gave none)
-- If this is lost, the next heartbeat ends the reading. Sent twice, it acts once.

local conversations = require('conversations')
local dispatch = require('dispatch')
local reading = require('reading')
local records = require('records')
local room = require('room')
local args = require('call').args

local ticket = records.find_ticket(args.id)
if ticket and ticket.memory and not ticket.begun and ticket.attempt == args.attempt then
  local engine = records.engine_of(ticket)
  if args.prompt > 0 and ticket.slice == 1 then
    local more = args.prompt - ticket.tokens
    conversations.learn_density(ticket, args.prompt)
    room.add(ticket, engine, 0, math.max(more, args.prompt - ticket.memory))
    ticket.tokens = args.prompt
  end
  reading.finish(ticket, engine)
  ticket.begun = true
  dispatch.run()
end
return records.finish({})
