-- Reads a waiting ticket's place and expected wait.
-- In:  id
-- Out: the fields of Place in store/queue.py; nothing if it does not wait

local forecast = require('forecast')
local lines = require('lines')
local records = require('records')
local args = require('call').args

local ticket = records.find_ticket(args.id)
if not ticket or ticket.engine then return '{}' end
local place, seconds = forecast.of(ticket)
local is_at_own_limit = lines.parts_by_limits(ticket) < 1
return cjson.encode({ place = place, seconds = seconds, is_at_own_limit = is_at_own_limit })
