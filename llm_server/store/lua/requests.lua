-- Admits and settles tickets: the two calls that every request makes. Calls that a process makes in
-- one turn of its loop come together, so that they load the modules and the records only once.
-- In:  from ARGV[4] on, three for each call: admit or settle, its arguments as JSON, and a receipt
-- Out: a list, with each call's answer as JSON. shared/admit.lua and shared/settle.lua describe them

local records = require('records')

local answers, admitted, has_changed = {}, {}, false
for i = 4, #ARGV, 3 do
  local args, number = cjson.decode(ARGV[i + 1]), #answers + 1
  local answer, unchanged = (ARGV[i] == 'admit' and require('admit') or require('settle'))(args, ARGV[i + 2])
  answers[number], admitted[number], has_changed = answer, args.ticket and args.ticket.id, has_changed or not unchanged
end
local grants = has_changed and records.save(answers[1]).grants or {}
-- The first answer has the grants, but a new ticket's own comes with its admission.
for number = #answers, 1, -1 do
  local id = number > 1 and admitted[number]
  if id and grants[id] then answers[number].grants, grants[id] = {[id] = grants[id]}, nil end
  answers[number] = cjson.encode(answers[number])
end
return answers
