-- Ends a ticket: frees what it had, corrects its charges, books usage, and grants the next.
-- In:  the fields of Settlement in store/queue.py, and the receipt as text
-- Out: left | settled (it was, before) | missing (Redis has lost it)
-- Sent twice, it settles once.

local books = require('books')
local call = require('call')
local conversations = require('conversations')
local light = require('light')
local maths = require('maths')
local meter = require('meter')
local N = require('numbers')
local prices = require('prices')
local receipts = require('receipts')
local records = require('records')
local room = require('room')
local tickets = require('tickets')

local MEASURABLE_OUTPUT = 8 -- a shorter reply says little about the token rate
local MAX_TOKEN_RATE = 10000

-- For expected waits: how much longer than their price tickets have lately kept their share of an
-- engine.
local function measure_stretch(ticket, pool, seconds)
  local engine = records.engine_of(ticket)
  if ticket.lane == 'idle' or engine.slots == 0 then return end
  local fade = math.exp(((pool.measured_at or 0) - call.now) / N.STRETCH_MEMORY)
  pool.held = (pool.held or 0) * fade + seconds * room.share(ticket, engine) * ticket.slice
  pool.priced, pool.measured_at = (pool.priced or 0) * fade + ticket.price, call.now
end

local function measure(ticket, args)
  local pool, own = records.pool(ticket.pool), records.habits_of(ticket)
  local seconds, line = math.max(call.now - ticket.granted, 1) / 1000, records.line_of(ticket)
  line.run_seconds = seconds
  measure_stretch(ticket, pool, seconds)
  local output = math.min(args.completion / ticket.sequences, ticket.output)
  if
    ticket.output > 0 and (args['end'] == 'done' or output > (own.peak_output or N.UNKNOWN_REPLY))
  then
    own.peak_output = math.max(output, N.PEAK_FADE * (own.peak_output or 0))
  end
  if args['end'] ~= 'done' or ticket.output == 0 then return end
  if output >= MEASURABLE_OUTPUT and not ticket.earlier then
    pool.token_rate = math.min(maths.blend(pool.token_rate, output / seconds, 0.05), MAX_TOKEN_RATE)
  end
end

-- Learns from the engine's counts, for the user's later tickets.
local function learn(ticket, args)
  local engine, own = records.engine_of(ticket), records.habits_of(ticket)
  if not ticket.returns then
    engine.churn = engine.churn + args.prompt - args.cached + args.completion
  end
  if ticket.light and own.is_light then light.note_chatting(ticket) end
  if not args.prompt_was_read or ticket.earlier or ticket.slice > 1 then return end
  if not ticket.begun then conversations.learn_density(ticket, args.prompt) end
  if args.cached_is_known then
    conversations.learn_hits(ticket, args.cached)
    records.pool(ticket.pool).reports_cache = true
  end
  conversations.remember(ticket, engine, args.prompt, args.completion)
end

-- Nothing may be written under the name of a front end's person who was deleted meanwhile. Returns
-- whether that is so. Their usage then counts for the front end alone.
local function forget_deleted_person(ticket)
  if not (ticket.actor and ticket.details) then return false end
  local others, person = ticket.details:match('^(.*\t)([^\t]*)$')
  for _, hash in ipairs({ 'people', 'users' }) do
    if redis.call('HEXISTS', call.prefix .. hash, person) == 1 then return false end
  end
  ticket.details = others
  return true
end

return function(args, receipt)
  local ticket = records.find_ticket(args.id)
  if not ticket then
    return {
      [redis.call('SISMEMBER', call.done_key, args.id) == 1 and 'settled' or 'missing'] = true,
    }
  end
  call.first_time(ticket.id)
  if books.has_paid(args) then
    args['end'], args.idle_tokens, args.money = 'failed', 0, 0
  end

  local pool, standing = records.pool(ticket.pool), records.standing_of(ticket)
  local counts = args['end'] == 'done' or args['end'] == 'aborted'
  local user_exists = not ticket.version or receipts.version_of(ticket.user)
  if forget_deleted_person(ticket) then receipt = '' end
  local reached = ticket.engine ~= nil
  local pays = reached and ticket.width > 0 and args['end'] ~= 'failed'
  if pays then
    tickets.charge(ticket, prices.final(ticket, args))
    -- Work that kept nobody waiting took nothing from anyone, so it leaves no lead.
    if pool.waiting == 0 and (pool.contended_at or 0) <= ticket.granted then
      pool.virtual_time[ticket.lane] = math.max(pool.virtual_time[ticket.lane], standing.counter)
    end
    if counts then measure(ticket, args) end
    if counts and user_exists then learn(ticket, args) end
  elseif ticket.blocking_since then
    -- The ticket gave up while room was being saved for it. Charge it for half of that, the average
    -- that stood empty. Otherwise a client could block the engine for free by giving up and
    -- retrying.
    tickets.charge(ticket, ticket.blocked_share / 2 * (call.now - ticket.blocking_since) / 1000)
  end
  if counts and user_exists and (reached or args.prompt > 0) then
    books.add_usage(ticket, args)
  elseif user_exists and (args.money or 0) > 0 then
    books.add_usage(ticket, { money = args.money, engine = args.engine, has_failed = true })
  end
  tickets.withdraw(ticket, pays and ticket.service or 0)
  -- A request that the engine refused still counts against the request limit. Otherwise such
  -- prompts could be sent without end.
  meter.settle(ticket, args, counts or reached and args['end'] == 'refused')
  if user_exists then receipts.add(ticket.user, receipt, ticket.actor) end
  tickets.depart(ticket)
  if #records.touched_pools() > 1 or pool.waiting > 0 then require('dispatch').run() end
  return { left = args.unawaited and {} or meter.allowance(ticket) }
end
