-- Keeps the sizes and indexes of stored responses. Redis expires a response's text by itself, and
-- its size and index entries are removed when a later response is stored.

local call = require('call')
local prefix, now = call.prefix, call.now
local responses = {}

local sizes = prefix .. 'response_bytes'

function responses.kept_bytes(name)
  return tonumber(redis.call('HGET', sizes, name)) or 0
end

function responses.count_bytes(entry, change)
  local user = entry:match('^[^:]*')
  for _, name in ipairs({ entry, user, 'all' }) do
    if redis.call('HINCRBY', sizes, name, change) <= 0 then redis.call('HDEL', sizes, name) end
  end
  local size, index = responses.kept_bytes(user), prefix .. 'response_users'
  if size > 0 then
    redis.call('ZADD', index, size, user)
  else
    redis.call('ZREM', index, user)
  end
end

function responses.forget(entry)
  responses.count_bytes(entry, 0 - responses.kept_bytes(entry))
  redis.call('ZREM', prefix .. 'responses', entry)
  redis.call('ZREM', prefix .. 'responses:' .. entry:match('^[^:]*'), entry)
  redis.call('ZREM', prefix .. 'responses_continued:' .. entry:match('^[^:]*'), entry)
  redis.call('DEL', prefix .. 'response:' .. entry)
end

function responses.keep_for(entry, milliseconds)
  local indexes = { prefix .. 'responses', prefix .. 'responses:' .. entry:match('^[^:]*') }
  for _, index in ipairs(indexes) do
    redis.call('ZADD', index, now + milliseconds, entry)
  end
  redis.call('PEXPIRE', prefix .. 'response:' .. entry, milliseconds)
end

return responses
