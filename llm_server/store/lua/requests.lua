-- Admits and settles tickets: the two calls that every request makes. Calls that a process makes in
-- one turn of its loop come together, so that they load the modules and the records only once.
-- In:  from ARGV[4] on, three for each call: admit or settle, its arguments as JSON, and a receipt
-- Out: a list, with each call's answer as JSON. shared/admit.lua and shared/settle.lua describe
--      them. If one fails, the list ends with its error, and the later ones are not made

local records = require('records')

local answers, admitted, has_changed, failure = {}, {}, false, nil
for i = 4, #ARGV, 3 do
  local args, number = cjson.decode(ARGV[i + 1]), #answers + 1
  -- The calls before one that fails have written some of their keys, so their records must be saved
  -- too.
  local ok, answer, unchanged =
    pcall(ARGV[i] == 'admit' and require('admit') or require('settle'), args, ARGV[i + 2])
  if not ok then
    failure = type(answer) == 'table' and answer.err or tostring(answer)
    break
  end
  answers[number] = answer
  admitted[number] = args.ticket and args.ticket.id
  has_changed = has_changed or not unchanged
end
if not answers[1] then return redis.error_reply(failure) end
local grants = has_changed and records.save(answers[1]).grants or {}
require('books').save()
-- All grants are returned in the first answer, except that a newly admitted ticket's grant moves to
-- the answer of its own call.
for number = #answers, 1, -1 do
  local id = number > 1 and admitted[number]
  if id and grants[id] then
    answers[number].grants, grants[id] = { [id] = grants[id] }, nil
  end
  answers[number] = cjson.encode(answers[number])
end
answers[#answers + 1] = failure and redis.error_reply(failure)
return answers
