-- Books a request's usage. store/ledger.py reads it.

local call = require('call')
local books, prefix, today = {}, call.prefix, call.today

local MOST_DETAILS = 20000 -- fields of one user's day. A front end can make up any number of people
local MEASURES = {prompt = 'prompt_tokens ', completion = 'completion_tokens ', cached = 'cached_tokens ', charged = 'charged_tokens '}

function books.add_usage(ticket, bill)
  local day, row = today .. ':' .. ticket.user, ticket.key .. ' ' .. ticket.model
  local key, details_key = prefix .. 'usage:' .. day, prefix .. 'usage_details:' .. day
  if redis.call('HINCRBY', key, 'requests ' .. row, '1') == 1 then redis.call('ZADD', prefix .. 'usage_index', today, day) end
  local details = ticket.details and row .. '\t' .. ticket.details
  if details and ticket.person and redis.call('HEXISTS', details_key, 'requests ' .. details) == 0
    and redis.call('HLEN', details_key) > MOST_DETAILS then
    details = details:gsub('[^\t]*$', '', 1)
  end
  if details then redis.call('HINCRBY', details_key, 'requests ' .. details, '1') end
  for name, measure in pairs(MEASURES) do
    if bill[name] > 0 then
      redis.call('HINCRBY', key, measure .. row, bill[name])
      if details then redis.call('HINCRBY', details_key, measure .. details, bill[name]) end
    end
  end
  if details and (bill.audio_seconds or 0) > 0 then redis.call('HINCRBY', details_key, 'audio_seconds ' .. details, bill.audio_seconds) end
end

-- Returns true if this bill is for a batch line that was already charged. Otherwise it marks the line as
-- charged. The mark and the usage are written in the same script, so Redis cannot lose one without the other.
function books.has_paid(bill)
  return bill.once and redis.call('SETBIT', prefix .. 'batch_paid:' .. bill.once[1], bill.once[2], '1') == 1
end

return books
