-- Reads a waiting ticket's place and expected wait.
-- In:  id
-- Out: place, seconds; nothing if it does not wait

local forecast = require('forecast')
local records = require('records')
local args = require('call').args

local ticket = records.find_ticket(args.id)
if not ticket or ticket.engine then return '{}' end
local place, seconds = forecast.of(ticket)
return cjson.encode({ place = place, seconds = seconds })
