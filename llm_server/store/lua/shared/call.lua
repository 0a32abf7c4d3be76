-- What every script is called with. ARGV[1] is the key prefix, ARGV[2] the calling process, and
-- ARGV[3] the arguments, as JSON. Only tests give a key, which holds the time.

local DAY = 86400000
local time = KEYS[1] and cjson.decode(redis.call('GET', KEYS[1])) or redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local done_key = ARGV[1] .. 'done:' .. ARGV[2]

local renewed = {}

-- Sets a key's time to live. The requests that one call handles often share their keys, and once is enough.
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

local gathered, MOST_GATHERED = {}, 1000

-- Adds values to a command, such as HDEL, that takes any number of them. The requests that one call handles then
-- share that command. `write_gathered` sends it, so nothing may read those values before.
local function gather(command, key, value, second)
  local name = command .. key
  local words = gathered[name] or {command, key}
  words[#words + 1] = value
  words[#words + 1] = second
  gathered[name] = #words < MOST_GATHERED and words or nil
  if not gathered[name] then redis.call(unpack(words)) end
end

local function write_gathered()
  for _, words in pairs(gathered) do redis.call(unpack(words)) end
  gathered = {}
end

return {
  gather = gather, write_gathered = write_gathered,
  prefix = ARGV[1], caller = ARGV[2], args = cjson.decode(ARGV[3]), done_key = done_key, first_time = first_time,
  renew = renew, time = time, now = now, today = math.floor(now / DAY), DAY = DAY,
}
