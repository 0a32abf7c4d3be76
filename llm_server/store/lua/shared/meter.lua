-- Rate limits. The minute is a sliding log with one entry for each second in use; an entry leaves
-- 60 s after its last request. Tokens are booked at admission, and corrected when they are known.

local MINUTE = 60000

local function metered_scopes(ticket)
  return {scope(ticket.user), ticket.key_limits and scope('key:' .. ticket.key) or nil}
end

local function age_meter(meter)
  while meter.times[1] and meter.times[1] + MINUTE <= now do
    table.remove(meter.times, 1)
    table.remove(meter.requests, 1)
    table.remove(meter.tokens, 1)
  end
  if meter.day ~= today then
    meter.day, meter.spent, meter.held = today, 0, 0
  end
end

local function total(column)
  local sum = 0
  for i = 1, #column do sum = sum + column[i] end
  return sum
end

-- Milliseconds until `amount` has left the minute.
local function wait_for(meter, column, amount)
  local wait = 0
  for i = 1, #column do
    if amount <= 0 then break end
    if column[i] > 0 then
      amount, wait = amount - column[i], meter.times[i] + MINUTE - now
    end
  end
  return wait
end

local function entry_at(meter, moment)
  for i = #meter.times, 1, -1 do
    if math.floor(meter.times[i] / 1000) == math.floor(moment / 1000) then return i end
  end
end

local function book_now(meter, requests, tokens)
  local i = entry_at(meter, now) or #meter.times + 1
  meter.times[i] = now
  meter.requests[i] = (meter.requests[i] or 0) + requests
  meter.tokens[i] = (meter.tokens[i] or 0) + tokens
end

local function reserve(ticket)
  ticket.admitted = now
  ticket.reserved = ticket.lane == 'main' and ticket.prompt + ticket.output * ticket.sequences or 0
  for _, meter in ipairs(metered_scopes(ticket)) do
    age_meter(meter)
    book_now(meter, 1, ticket.reserved)
    meter.spent, meter.held = meter.spent + ticket.reserved, meter.held + ticket.reserved
  end
end

-- Replaces the reservation by `tokens`. What goes beyond it is debt, booked now.
local function settle_meters(ticket, tokens, counts_as_request)
  local excess = tokens - ticket.reserved
  for _, meter in ipairs(metered_scopes(ticket)) do
    age_meter(meter)
    local i = entry_at(meter, ticket.admitted)
    if i then
      meter.tokens[i] = math.max(0, meter.tokens[i] + math.min(excess, 0))
      if not counts_as_request then meter.requests[i] = math.max(0, meter.requests[i] - 1) end
    end
    if excess > 0 then book_now(meter, 0, excess) end
    if math.floor(ticket.admitted / DAY) == today then
      meter.spent = math.max(0, meter.spent + excess)
      meter.held = math.max(0, meter.held - ticket.reserved)
    end
  end
end

-- What is left of each limit, and the milliseconds until it is whole again.
local function allowance(ticket)
  local left = {}
  local function offer(name, limit, used, reset)
    local remaining = math.max(0, limit - used)
    if not left[name] or remaining < left[name][2] then left[name] = {limit, remaining, reset} end
  end
  for i, meter in ipairs(metered_scopes(ticket)) do
    local limits = i == 1 and ticket.limits or ticket.key_limits
    age_meter(meter)
    local reset = meter.times[1] and meter.times[#meter.times] + MINUTE - now or 0
    if limits.requests_per_minute then
      offer('requests', limits.requests_per_minute, total(meter.requests), reset)
    end
    if limits.tokens_per_minute then
      offer('tokens', limits.tokens_per_minute, total(meter.tokens), reset)
    end
    if limits.tokens_per_day then
      offer('day', limits.tokens_per_day, meter.spent, DAY - now % DAY)
    end
  end
  return left
end
