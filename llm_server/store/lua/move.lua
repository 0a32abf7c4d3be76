-- Moves a ticket to another model. What it had reserved is free for its new reservation, and for no
-- other.
-- In:  ticket (as for the new model, with the same id and a new attempt), cached_weight
-- Out: as admit.lua. After a refusal, the ticket is as it was.
-- Sent twice, it moves once.

local dispatch = require('dispatch')
local entry = require('entry')
local meter = require('meter')
local records = require('records')
local tickets = require('tickets')
local args = require('call').args

local new, old = args.ticket, records.find_ticket(args.ticket.id)
-- Its process will restore it.
if not old then return cjson.encode({ refused = { cause = 'no_engine' } }) end
if old.model == new.model then return cjson.encode(entry.answer(old)) end

-- These two change only records in memory, which a refusal does not save.
meter.settle(old, meter.FREE, false)
local refusal = entry.check(args)
if refusal then return cjson.encode({ refused = refusal }) end

tickets.withdraw(old, 0)
tickets.depart(old)
local _, expected = entry.enter(new)
meter.reserve(new)
dispatch.run()
return records.finish(entry.answer(new, expected))
