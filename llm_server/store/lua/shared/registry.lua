-- The engines that workers have published. A pool holds a copy of what dispatch needs from each.

local cache = require('cache')
local call = require('call')
local records = require('records')
local prefix, caller, now, time = call.prefix, call.caller, call.now, call.time
local registry = {}

local REMEMBER_MODELS, MOST_FORMER_MODELS = 30 * call.DAY, 2000

function registry.read()
  local found, flat = {}, redis.call('HGETALL', prefix .. 'engines')
  for i = 1, #flat, 2 do
    found[flat[i]] = cmsgpack.unpack(flat[i + 1])
  end
  return found
end

function registry.announce()
  redis.call('SET', prefix .. 'engines_version', time[1] .. time[2] .. caller)
  redis.call('PUBLISH', prefix .. 'all', 'engines')
end

function registry.leave_pool(record)
  if record.pool == '' then return end
  local engines = records.pool(record.pool).engines
  local used = engines[record.id] and engines[record.id].used or 0
  if used > 0 then
    engines[record.id].state, engines[record.id].slots, engines[record.id].reserved = nil, 0, 0
  else
    engines[record.id] = nil
  end
end

-- Remembers the models that an engine had, except those that its `successor` record has too.
function registry.note_former_models(record, was_replaced, successor)
  local key, card = prefix .. 'former_models', cjson.decode(record.card)
  local kept = successor and cjson.decode(successor.card).models or {}
  local has_noted = false
  for name in pairs(card.models or {}) do
    if kept[name] == nil then
      local former =
        { engine = record.name, was_replaced = was_replaced, task = card.task, at = now }
      redis.call('HSET', key, name, cjson.encode(former))
      has_noted = true
    end
  end
  local flat = has_noted and redis.call('HGETALL', key) or {}
  for i = 1, #flat, 2 do
    local at = cjson.decode(flat[i + 1]).at
    local is_old = now - at > REMEMBER_MODELS or (#flat > 2 * MOST_FORMER_MODELS and at < now)
    if is_old then redis.call('HDEL', key, flat[i]) end
  end
end

function registry.forget(record, was_replaced)
  registry.note_former_models(record, was_replaced)
  registry.leave_pool(record)
  redis.call('HDEL', prefix .. 'engines', record.id)
  registry.announce()
end

function registry.is_up(record)
  for _, up in pairs(record.workers) do
    if up then return true end
  end
  return false
end

function registry.launch_of(engine_id)
  return redis.call('GET', prefix .. 'launch:' .. engine_id)
end

local function state_of(record, hold, phase)
  if phase == 'asleep' or phase == 'yielding' or (phase == 'loading' and not record.up) then
    return not record.left_at and not hold and 'coming' or 'closed'
  end
  if not record.up or hold == 'pause' then return 'closed' end
  local is_ending = phase == 'leaving' or phase == 'stopping' or phase == 'stopped'
  return (hold or is_ending) and 'drain' or 'open'
end

function registry.write(record)
  local launch = cjson.decode(registry.launch_of(record.id) or '{}')
  if record.pool == '' and launch.models then record.pool = launch.models[1] end
  local attended = next(record.workers) ~= nil
  record.up = registry.is_up(record)
  -- It may come back with another template, or other flags.
  if not record.up then redis.call('DEL', prefix .. 'quirks:' .. record.id) end
  record.left_at = not attended and (record.left_at or now) or nil
  redis.call('HSET', prefix .. 'engines', record.id, cmsgpack.pack(record))
  if record.pool ~= '' then
    local engines = records.pool(record.pool).engines
    local engine = engines[record.id] or records.new_engine()
    local hold = redis.call('HGET', prefix .. 'holds', record.name)
    hold = hold and cjson.decode(hold).hold
    engine.slots = record.slots
    engine.reserved = record.reserved
    engine.idle_slots = record.idle_slots
    engine.layout = record.layout
    engine.kv_tokens = record.kv_tokens
    engine.long_prompts = record.long_prompts
    engine.paced = record.paced
    engine.ram_tokens = record.ram_tokens
    engine.prices = record.prices
    engine.borrowed = record.borrowed
    -- An engine that was down may come back with an empty cache.
    if not record.up and engine.state ~= 'closed' then cache.forget_all(record.id, engine) end
    engine.state, engine.load_seconds = state_of(record, hold, launch.phase), launch.load_seconds
    engines[record.id] = engine
  end
  registry.announce()
end

-- `hold` is JSON, or nil for none.
function registry.set_hold(name, hold)
  if hold then
    redis.call('HSET', prefix .. 'holds', name, hold)
  else
    redis.call('HDEL', prefix .. 'holds', name)
  end
  for _, record in pairs(registry.read()) do
    if record.name == name then registry.write(record) end
  end
end

function registry.end_holds_that_are_over()
  local flat = redis.call('HGETALL', prefix .. 'holds')
  for i = 1, #flat, 2 do
    local ends = cjson.decode(flat[i + 1]).ends
    if ends and ends * 1000 <= now then registry.set_hold(flat[i], nil) end
  end
end

function registry.remove_worker(process, only_engine)
  for id, record in pairs(registry.read()) do
    if record.workers[process] ~= nil and (only_engine or id) == id then
      record.workers[process] = nil
      registry.write(record)
    end
  end
end

return registry
