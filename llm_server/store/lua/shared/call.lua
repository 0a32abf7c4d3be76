-- What every script is called with. ARGV[1] is the key prefix, ARGV[2] the calling process, and
-- ARGV[3] the arguments, as JSON. Only tests give a key, which holds the time.

local DAY = 86400000
local time = KEYS[1] and cjson.decode(redis.call('GET', KEYS[1])) or redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local done_key = ARGV[1] .. 'done:' .. ARGV[2]

local renewed = {}

-- Sets a key's time to live. The requests that one call handles often share their keys, and once is
-- enough.
local function renew(key, seconds)
  renewed[key] = renewed[key] or redis.call('EXPIRE', key, seconds)
end

-- A process that got no answer sends a script again. So a step that must happen once leaves its id
-- in a set, until the process's heartbeat shows that it will not be sent any more.
local function first_time(id)
  local new = redis.call('SADD', done_key, id) == 1
  renew(done_key, '86400')
  return new
end

local MOST_GATHERED = 1000 -- words of one command; Lua cannot pass more than 8,000
local gathered, by_name = {}, {}

-- Sends the gathered commands, in the order in which they were begun.
local function write_gathered()
  for _, words in ipairs(gathered) do
    redis.call(unpack(words))
  end
  gathered, by_name = {}, {}
end

-- Adds one or two values to a command, such as HDEL, that takes any number of them. The requests
-- that one call handles then share that command. It is sent later, so the script must not count on
-- its effect.
local function gather(command, key, value, second)
  local words = by_name[command .. key] or { command, key }
  if #words == 2 then
    by_name[command .. key], gathered[#gathered + 1] = words, words
  end
  words[#words + 1], words[#words + 2] = value, second
  if #words > MOST_GATHERED then write_gathered() end
end

return {
  gather = gather,
  write_gathered = write_gathered,
  prefix = ARGV[1],
  caller = ARGV[2],
  args = cjson.decode(ARGV[3]),
  done_key = done_key,
  first_time = first_time,
  renew = renew,
  time = time,
  now = now,
  today = math.floor(now / DAY),
  DAY = DAY,
}
