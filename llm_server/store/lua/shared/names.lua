-- The index of names: the hash of a name -> the account that has it.

local call = require('call')
local names, prefix = {}, call.prefix

local INDEX = prefix .. 'new_names'
local FORMAT = '2' -- of a store that has an account whose id is not the hash of its name

function names.record_of(user_id)
  local text = redis.call('HGET', prefix .. 'users', user_id)
    or redis.call('HGET', prefix .. 'people', user_id)
  return text and cjson.decode(text)
end

-- Whether another account has one of the record's names. One of format 1 has its name's hash for an
-- id.
function names.are_taken(record)
  for _, key in ipairs(record.name_keys) do
    local holder = redis.call('HGET', INDEX, key) or key
    if holder ~= record.id and names.record_of(holder) then return true end
  end
end

function names.take(record)
  for _, key in ipairs(record.name_keys) do
    redis.call('HSET', INDEX, key, record.id)
  end
  if redis.call('GET', prefix .. 'format') == '1' then
    redis.call('SET', prefix .. 'format', FORMAT)
  end
end

-- Frees the names of an account as it is stored.
function names.free(user_id)
  local record = names.record_of(user_id) or {}
  for _, key in ipairs(record.name_keys or {}) do
    redis.call('HDEL', INDEX, key)
  end
  local flat = record.new_name and redis.call('HGETALL', INDEX) or {} -- format 1 does not list them
  for i = 1, #flat, 2 do
    if flat[i + 1] == user_id then redis.call('HDEL', INDEX, flat[i]) end
  end
end

return names
