-- The live queue has a version of its own, apart from the store's format. Raise it with any change
-- after which the scripts before it and after it could not share tickets, pools or lines.

local call = require('call')
local version, prefix = {}, call.prefix

local VERSION = '3'
local LIVE_KEYS = 'tickets pools engines processes heartbeat owned done job line ready held fresh '
  .. 'chat light chatting debtors conversations cached evicted evicted_due'

version.OURS = VERSION

local function drop_live_keys()
  local is_live = {}
  for name in LIVE_KEYS:gmatch('%S+') do
    is_live[name] = true
  end
  for _, key in ipairs(redis.call('KEYS', prefix:gsub('%p', '\\%0') .. '*')) do
    if is_live[key:match('^[^:]*', #prefix + 1)] then redis.call('UNLINK', key) end
  end
end

-- Makes the queue one of our version, and drops what another version has left in it. Returns false,
-- and changes nothing, while a process of that version still has its lease.
function version.take_over()
  if redis.call('GET', prefix .. 'queue_version') == VERSION then return true end
  if redis.call('ZCOUNT', prefix .. 'processes', call.now, '+inf') > 0 then return false end
  if redis.call('EXISTS', prefix .. 'pools') == 1 then drop_live_keys() end
  redis.call('SET', prefix .. 'queue_version', VERSION)
  return true
end

return version
