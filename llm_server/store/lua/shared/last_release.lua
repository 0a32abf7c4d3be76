-- Repairs what hosts of release cb225fe leave behind while they share this Redis, during an upgrade.

local call, lines, records = require('call'), require('lines'), require('records')
local last_release = {}

-- Such a host ends tickets without releasing those that they held.
function last_release.release_if_free(ticket)
  local line, user = records.line_of(ticket)
  local place = tonumber(redis.call('ZSCORE', lines.key(line, user), ticket.id))
  if place < lines.HELD or lines.parts_by_limits(ticket) < 1 then return end
  redis.call('ZADD', lines.key(line, user), ticket.order or ticket.sequence, ticket.id)
  lines.rank(user)
end

-- Such a host adds the time since the pool's `epoch` to the ranks that it writes.
function last_release.rank_by_counter_again(pool)
  for _, lane in ipairs({'main', 'idle'}) do
    for _, user_id in ipairs(redis.call('ZRANGE', call.prefix .. 'ready:' .. lane .. ':' .. pool.name, 0, -1)) do
      lines.rank(records.scope(user_id))
    end
  end
  pool.epoch = nil
  for _, engine in pairs(pool.engines) do engine.reading = nil end -- a sum that only those hosts keep
end

return last_release
