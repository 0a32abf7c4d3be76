-- Books one day of a user's usage anew.
-- In:  user, day; and either person and heir, to move that person's rows to a member or ('') to
--      nobody; or the tier and group of a user who was deleted. What they used in a group then
--      stays in its total, under the user `deleted`, and the rest goes.
-- Sent twice, the second finds nothing to move.

local call = require('call')
local meter = require('meter')
local records = require('records')
local prefix, args = call.prefix, call.args

local DELETED = 'deleted'
local plain = prefix .. 'usage:' .. args.day .. ':'
local details = prefix .. 'usage_details:' .. args.day .. ':'
local hours = prefix .. 'usage_hours:' .. args.day .. ':' .. args.user

local function each_field(key, visit)
  local flat = redis.call('HGETALL', key)
  for i = 1, #flat, 2 do
    visit(flat[i], tonumber(flat[i + 1]), key)
  end
end

-- What a person has spent counts against the limits of the member whom they have joined.
local function add_to_spending(member_id, tokens)
  local member = records.scope(member_id)
  redis.call('HINCRBY', prefix .. 'spending', args.day .. ' ' .. member_id, tokens)
  meter.age(member)
  member.spent, member.earlier = member.spent + (args.day == call.today and tokens or 0), nil
end

local function move_person(field, count, key)
  local rest, person = field:match('^(.*\t)([^\t]*)$')
  if person ~= args.person then return end
  redis.call('HINCRBY', key, rest .. args.heir, count)
  redis.call('HDEL', key, field)
  if args.heir ~= '' and key ~= hours and field:find('^charged_tokens[ @]') then
    add_to_spending(args.heir, count)
  end
end

local function keep_for_group(field, count)
  local measure, model, tier, group = field:match('^(%S+) %S* (.*)\t([^\t]*)\t([^\t]*)\t[^\t]*$')
  if group == '' then return end
  local row, name = measure .. ' - ' .. model, measure:match('^[^@]*')
  if name ~= 'audio_seconds' then
    redis.call('HINCRBY', plain .. DELETED, name .. ' - ' .. model, count)
  end
  redis.call('HINCRBY', details .. DELETED, row .. '\t' .. tier .. '\t' .. group .. '\t', count)
  redis.call('ZADD', prefix .. 'usage_index', args.day, args.day .. ':' .. DELETED)
end

if args.person then
  each_field(details .. args.user, move_person)
  each_field(hours, move_person)
  return records.finish({})
end
if redis.call('EXISTS', details .. args.user) == 1 then
  each_field(details .. args.user, keep_for_group)
elseif args.group then -- a day from before details were booked goes by the user's last group
  each_field(plain .. args.user, function(field, count)
    keep_for_group(field .. '\t' .. args.tier .. '\t' .. args.group .. '\t', count)
  end)
end
redis.call('DEL', plain .. args.user, details .. args.user, hours)
redis.call('ZREM', prefix .. 'usage_index', args.day .. ':' .. args.user)
return '{}'
