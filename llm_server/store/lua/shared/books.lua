-- Books a request's usage. store/ledger.py reads it, and describes the fields.

local call = require('call')
local books, prefix, today = {}, call.prefix, call.today

local MOST_DETAILS = 20000 -- fields of one user's day. A front end can make up any number of people
local HOURS_KEPT_SECONDS = 32 * 86400
local MEASURES = {
  prompt = 'prompt_tokens',
  completion = 'completion_tokens',
  cached = 'cached_tokens',
  charged = 'charged_tokens',
  money = 'money',
}

-- By hash and field. One call often settles several requests of a user, and these share their
-- writes.
local sums = {}

-- `row` is all that follows the measure's name in a field.
local function add_to(key, row, bill, with_audio)
  sums[key] = sums[key] or {}
  local fields = sums[key]
  local function add(measure, amount)
    if amount and amount > 0 then
      fields[measure .. row] = (fields[measure .. row] or 0) + amount
    end
  end
  add('requests', bill.has_failed and 0 or 1)
  for name, measure in pairs(MEASURES) do
    add(measure, bill[name])
  end
  add('audio_seconds', with_audio and bill.audio_seconds)
end

local function is_one_person_too_many(key, row)
  return redis.call('HEXISTS', key, 'requests' .. row) == 0
    and redis.call('HLEN', key) > MOST_DETAILS
end

local function add_detailed(key, row, ticket, bill)
  if ticket.actor and is_one_person_too_many(key, row) then
    row = row:gsub('[^\t]*$', 'others', 1)
  end
  add_to(key, row, bill, true)
end

-- The usage is written by books.save.
function books.add_usage(ticket, bill)
  local day, row = today .. ':' .. ticket.user, ' ' .. ticket.key .. ' ' .. ticket.model
  local key = prefix .. 'usage:' .. day
  if not sums[key] and redis.call('HLEN', key) == 0 then
    redis.call('ZADD', prefix .. 'usage_index', today, day)
  end
  add_to(key, row, bill)
  if not ticket.details then return end
  local engine, hour = '@' .. (bill.engine or ''), '@' .. math.floor(call.now % call.DAY / 3600000)
  row = row .. '\t' .. ticket.details
  add_detailed(prefix .. 'usage_details:' .. day, engine .. row, ticket, bill)
  add_detailed(prefix .. 'usage_hours:' .. day, engine .. hour .. row, ticket, bill)
end

function books.save()
  for key, fields in pairs(sums) do
    for field, amount in pairs(fields) do
      redis.call('HINCRBY', key, field, ('%d'):format(amount))
    end
    if key:find(prefix .. 'usage_hours:', 1, true) then call.renew(key, HOURS_KEPT_SECONDS) end
  end
  sums = {}
end

-- Returns true if this bill is for a batch's row that was already charged. Otherwise it marks the
-- row as charged. The mark and the usage are written in the same script, so Redis cannot lose one
-- without the other.
function books.has_paid(bill)
  return bill.once
    and redis.call('SETBIT', prefix .. 'batch_paid:' .. bill.once[1], bill.once[2], '1') == 1
end

return books
