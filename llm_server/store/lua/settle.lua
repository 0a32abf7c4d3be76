-- Ends a ticket: frees its slots or place, corrects its charges, books usage, grants the next.
-- In:  id, prompt, completion, cached, charged, service, end (done, aborted, refused or failed);
--      ARGV[4] is the receipt
-- Out: missing | left
-- Sent twice, it settles once.
--#include state meter lines dispatch receipts

local MEASURABLE_OUTPUT = 8 -- a shorter reply says little about the token rate

local function blend(mean, sample, share)
  return mean and mean + (sample - mean) * share or sample
end

local function measure(ticket)
  local own_pool, lane = pool(ticket.pool), lane_of(ticket)
  local seconds = math.max(now - ticket.granted, 1) / 1000
  own_pool.samples = math.min((own_pool.samples or 0) + 1, 50)
  own_pool.hold_seconds = blend(own_pool.hold_seconds, seconds, 1 / own_pool.samples)
  if args['end'] ~= 'done' or ticket.sequences == 0 then return end
  lane.mean_output = blend(lane.mean_output, args.completion / ticket.sequences, 0.2)
  if args.completion >= MEASURABLE_OUTPUT * ticket.sequences then
    own_pool.token_rate = blend(own_pool.token_rate, args.completion / ticket.slots / seconds, 0.05)
  end
end

local function book_usage(ticket)
  local key, row = prefix .. 'usage:' .. today .. ':' .. ticket.user, ticket.key .. ' ' .. ticket.model
  if redis.call('HINCRBY', key, 'requests ' .. row, '1') == 1 then
    redis.call('ZADD', prefix .. 'usage_index', today, today .. ':' .. ticket.user)
  end
  for _, name in ipairs({'prompt', 'completion', 'cached', 'charged'}) do
    if args[name] > 0 then redis.call('HINCRBY', key, name .. '_tokens ' .. row, args[name]) end
  end
end

local ticket = find_ticket(args.id)
if not ticket then return finish({missing = true}) end

local counts = args['end'] == 'done' or args['end'] == 'aborted'
local user_exists = not ticket.version or redis.call('HEXISTS', prefix .. 'versions', ticket.user) == 1
local service = 0
if ticket.engine and args['end'] ~= 'failed' then
  service = math.max(args.service, slot_time_service(ticket))
  if counts then measure(ticket) end
elseif ticket.held_since then
  -- It left while slots stood empty for it, half of them on average. Else a retry would be free.
  charge(ticket, slot_time_service(ticket, ticket.held_since) / 2)
end
if counts and user_exists and (ticket.engine or args.prompt > 0) then book_usage(ticket) end
withdraw(ticket, service)
settle_meters(ticket, args.charged, counts)
delete_ticket(ticket)
if user_exists then add_receipt(ticket.user, ARGV[4]) end
rank_user(scope(ticket.user))
dispatch()
return finish({left = allowance(ticket)})
