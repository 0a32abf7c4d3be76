-- Books a request's usage. store/ledger.py reads it.

local call = require('call')
local books, prefix, today = {}, call.prefix, call.today

local MOST_DETAILS = 20000 -- fields of one user's day. A front end can make up any number of people
local MEASURES = {
  requests = 'requests ', prompt = 'prompt_tokens ', completion = 'completion_tokens ', cached = 'cached_tokens ',
  charged = 'charged_tokens ', audio_seconds = 'audio_seconds ',
}

local sums = {} -- by hash and row. One call often settles several requests of a user, and these share their writes

local function add_to(key, row, bill)
  sums[key] = sums[key] or {}
  local sum = sums[key][row] or {requests = 0, prompt = 0, completion = 0, cached = 0, charged = 0, audio_seconds = 0}
  sums[key][row], sum.requests = sum, sum.requests + 1
  sum.prompt, sum.completion = sum.prompt + bill.prompt, sum.completion + bill.completion
  sum.cached, sum.charged = sum.cached + bill.cached, sum.charged + bill.charged
  return sum
end

-- The usage is written by books.save.
function books.add_usage(ticket, bill)
  local day, row = today .. ':' .. ticket.user, ticket.key .. ' ' .. ticket.model
  local key, details_key = prefix .. 'usage:' .. day, prefix .. 'usage_details:' .. day
  if not sums[key] and redis.call('HLEN', key) == 0 then redis.call('ZADD', prefix .. 'usage_index', today, day) end
  add_to(key, row, bill)
  if not ticket.details then return end
  row = row .. '\t' .. ticket.details
  if ticket.actor and redis.call('HEXISTS', details_key, 'requests ' .. row) == 0 and redis.call('HLEN', details_key) > MOST_DETAILS then
    row = row:gsub('[^\t]*$', 'others', 1)
  end
  local sum = add_to(details_key, row, bill)
  sum.audio_seconds = sum.audio_seconds + (bill.audio_seconds or 0)
end

function books.save()
  for key, rows in pairs(sums) do
    for row, sum in pairs(rows) do
      for name, amount in pairs(sum) do
        if amount > 0 then redis.call('HINCRBY', key, MEASURES[name] .. row, amount) end
      end
    end
  end
  sums = {}
end

-- Returns true if this bill is for a batch line that was already charged. Otherwise it marks the line as
-- charged. The mark and the usage are written in the same script, so Redis cannot lose one without the other.
function books.has_paid(bill)
  return bill.once and redis.call('SETBIT', prefix .. 'batch_paid:' .. bill.once[1], bill.once[2], '1') == 1
end

return books
