-- Every Redis key, and every field of the records that the scripts keep. docs/development.md
-- defines the words. Each key starts with the prefix. Times are milliseconds by Redis's clock.
--
-- ACCOUNTS AND BOOKS (the records are the classes in store/accounts.py)
--   format                    string  the store's format version
--   secret                    string  the key of the hashes that disguise addresses and salts
--   users, keys, invites      hash    id -> JSON
--   people                    hash    the same, of those whom a front end has named and staff have not touched
--   people_seen               zset    those, by when they were last named
--   new_names                 hash    the hash of a name -> the account that has it (names.lua)
--   ended_keys                set     the ids of all keys that were ever revoked or deleted
--   allowed:NAME              string  what a moderator has used of an allowance
--   versions                  hash    user -> a token that changes with each write to the account
--   user_keys:USER            set     the user's key ids
--   invite_uses               hash    invite -> times used
--   usage:DAY:USER            hash    "MEASURE KEY MODEL" -> count; DAY is days since 1970
--   usage_details:DAY:USER    hash    the same, by tier, group and person too (store/ledger.py)
--   usage_hours:DAY:USER      hash    the same again, by hour too; kept for a month
--   usage_index               zset    "DAY:USER", by day
--   receipts:SCOPE            list    JSON (protocol/receipt.py), newest first; of a user or a person
--   networks:DAY:KEY          set     the disguised networks that the key was used from
--   attempt_ids:KIND:WHO      set     ids of attempts, such as failed sign-ins, in this window
--   spending                  hash    "DAY SCOPE" -> tokens, for weeks and months (periods.lua)
--   identities                hash    a provider's identity, hashed -> the user who last had it; closed:IDENTITY -> its own first account
--   sign_in_tokens            hash    user -> their provider's token, encrypted
--   rechecks                  zset    users, by when their provider is asked about them again
--   recheck:USER              string  set while a process is asking
--   refusals:HOUR             zset    users, by their refused requests; HOUR is hours since 1970
--   history                   list    JSON of `metrics` in short, one a minute, newest first
--   hour:HOUR, open_hours     hash, set  "COUNT\tMODEL" -> sum (policy/history.py); the hours that have one
--   hours                     hash    HOUR -> the same, packed, once the hour is over (store/history.py)
--   ram_hits:ENGINE           string  its count of tokens found in RAM, as far as `hour` has them
--   history_taken             string  set while the newest of those is under a minute old
--   restoring:KEY             any     what a restore has prepared, before it replaces KEY
--   admins:lock               string  the token of whoever is ending an admin's access
--   audit                     list    JSON, newest first
--   metrics                   hash    sample -> sum
--   alerts                    set     the troubles that a webhook was told of, and are not over
--   alerts:sender             string  the process that will tell if Redis fails
--   write_check               string  set by health checks, to see that Redis takes writes
-- PROCESSES
--   processes                 zset    process, by the end of its lease
--   heartbeat                 hash    last (any process's), reap_from (no lease ends before it)
--   owned:PROCESS             hash    ticket -> its grant, or '' while it waits
--   done:PROCESS              set     ids of steps that must not be repeated (call.lua)
--   counted:PROCESS           string  the last batch that the process added to `metrics`
--   inbox:PROCESS, all        channel hints: grants, job offers, relay frames, "engines", "account USER"
--   job:ID                    string  a job on its way to a remote worker
-- ENGINES
--   engines                   hash    id -> engine record
--   former_models             hash    model -> JSON of FormerModel (policy/engine_card.py), for 30 days
--   engines_version           string  changes with every engine record
--   holds                     hash    engine name -> JSON of the operator's pause, drain or stop
--   engine_names              hash    a supervisor -> JSON of the engines that it had at its last start
--   gpu_reports               hash    host -> JSON of GpuReport (gpus/report.py)
--   gpu_loans                 set     JSON of each Loan (gpus/loans.py)
--   launch:ENGINE             string  JSON of its supervisor's word on it (policy/launch_status.py)
--   restart:ENGINE            string  a token, until its supervisor has seen this request
--   adapters:ENGINE           zset    "NAME\nSOURCE" of loaded adapters, by last use
--   adapters:ENGINE:lock      string  the token of whoever is loading one
--   quirks:ENGINE             set     "QUIRK MODEL": what it has refused (policy/quirks.py)
-- KEPT RESPONSES (ENTRY is "USER:ID:PART", and PART is input or output)
--   response:ENTRY            string  compressed and encrypted
--   responses, responses:USER zset    entry, by when it ends
--   responses_continued:USER  zset    the inputs of those that a later response has continued
--   responses_evicted:USER    zset    the ids of the last that were deleted to make room
--   response_users            zset    users, by their size
--   response_bytes            hash    entry, USER or "all" -> its size
-- BATCHES (their files and journals are on disk; see batches/folder.py)
--   batch_paid:BATCH          bitmap  the lines that have been charged
--   batches:folder            string  "ID HOST" of the folder that has the files (batches/keeper.py)
--   batches:host              string  the host that runs them, for as long as it does
--   handovers                 zset    "OWNER HEIR", by time: whose files go where (store/belongings.py)
-- THE QUEUE (LANE is main or idle)
--   queue_version             string  of the processes, the engines and the queue (version.lua)
--   tickets                   hash    id -> ticket
--   state:SCOPE               string  scope. SCOPE is USER, key:KEY, or the id of a Scope (store/queue.py)
--   pools                     hash    name -> pool
--   line:LANE:POOL:USER       zset    the user's waiting tickets, oldest first
--   ready:LANE:POOL           zset    users with a ticket that may start, in fair order
--   held:LANE:POOL:SCOPE      zset    tickets that this key's or person's limit holds, by their place
--   light:POOL                zset    waiting light tickets (lines.lua has their order)
--   chatting:POOL             zset    light users, by their last request
--   debtors:POOL              zset    "WEIGHT USER", by the `paid` at which their debt is gone
--   evicted:POOL              zset    tickets that are set aside (evicted.lua), the next one first
--   cached:ENGINE             zset    "TOKENS ID" of paused conversations, by the end of their turn
--   conversations:POOL:USER   list    conversation records, newest first
--
-- TICKET: one request. TicketSpec in store/queue.py describes what its process gives:
--     id user key version model pool prompt output sequences width limits key_limits weight lane
--     only avoided attempt size exact_size prefix_hashes parts counts_as_one least_output scopes person actor
--     stoppable in_batch audio_seconds details rates price_rates may_borrow
--   and the scripts add:
--   process         the process that owns it
--   admitted        when its tokens were reserved
--   reserved        what those count as in the main lane; idle_reserved, in the idle lane; money_reserved
--   sequence        its order in its pool; and in its user's line, unless it has an `order` there
--   position        in a front end's line: the GPU time that its person will have had by its start;
--                   advance: what that person was charged for it on arrival
--   price           the GPU time that its next or present batch is expected to take
--   light           it is served as chat is; reserve_share: how much of the reserve it may then use
--   light_order     the `paid` at which its debt will be gone, in milliseconds
--   used            the GPU time that it counts as in debts; debt, light_debt: what that has added to each
--   is_short        it is light, and its prompt may use the memory of the reserve
--   history         the CONVERSATION that it continues, cut to the part that they share; and
--                   expected, the tokens of it that should have been in the cache at the grant;
--                   cache_needed, the size of a cache that would have kept all of it
--   returns         its prompt is worth keeping in the cache
--   is_aside        it waits in `evicted`, and not in its line; may_reread: it has done so
--   waited_for      what was last short for it: slots, memory, prompt_lane, cache, own_limit or turn
--   waited_since    since when; waited_most: the cause that has lasted longest so far, and how long
--   blocking_since  since when room has been saved for it; blocked_share: how much of an engine
--   failed_on       the engine that failed it
--   served          the GPU time of its finished batches; earlier: their token counts
--   and while it runs:
--   engine, granted where, and since when
--   batch           the parts that it was granted
--   service         the GPU time that its user has been charged for this batch so far
--   tokens, cached  one prompt's expected size, and how much of it is expected in the cache
--   memory          the KV-cache tokens that are counted for it
--   made, growth    its output at the last heartbeat, and the memory that heartbeats have added
--   passed          if it passed the first in fair order: the `since` of that count; class: its class there
--   lane_kind       while it is a reader (reading.lua): long_lanes or short_lanes, the engine's count
--                   that it is in; prompt_lanes: as how many readers it counts
--   begun           its first token has come
--
-- SCOPE: a user, a key that has limits of its own, a group, or a person that a front end has named.
--   id
--   queue              the version of the queue that its live counts belong to
--   running, waiting   slots in use and tickets in line; idle_running, idle_waiting: those of them
--                      in the idle lane
--   batch_running, batch_waiting  those of the idle lane's that are lines of batches
--   day_requests       today's requests
--   audio              today's seconds of speech, with those that live tickets have reserved
--   log                the last minute's requests and tokens (meter.lua); requests, tokens: its sums
--   day                the day of the next four
--   spent, held        tokens against the day's limit, and the part of them that live tickets hold
--                      as reservations; idle_spent, idle_held: the same for the idle lane
--   earlier            day; and week, month: what was spent in that period before that day
--   caught_up          of a key: the version of its user at which `spent` was checked against the books
--   concurrent, weight of the user's latest ticket
--   holds              there may be tickets in its `held` sets
--   lanes              "LANE:POOL" -> one table with three parts, each with its own function below:
--     the STANDING in fair order
--       name kind pool     that name, and its two parts
--       counter            GPU time had, divided by weight
--       light_debt         of all its light work (light.lua)
--       ready              whether the user is in that set
--     the LINE
--       waiting, live      tickets in line; and those running too
--       waiting_price      the sum of the waiting ones' prices
--       evicted            those of them that are set aside; evicted_until: the last one's place there
--       run_seconds        the mean time from a grant to its end
--       moved_at, pace     when a ticket last started, and the mean seconds between such starts
--       position           of a front end: the highest that a ticket has started with
--     the HABITS, which are all that a person has
--       peak_output        the longest of the recent replies
--       debt               of all their work (light.lua); is_light: whether their last ticket was
--       density            real tokens for each estimated one
--       hits               the share of expected cache hits that were real
--       returns            the share of prompts that continue a conversation
--       remembered         whether there are conversation records
--       served             the position of their next ticket in a front end's line
--
-- POOL: the engines that serve one model, and their common line.
--   name, waiting, idle_waiting
--   sequence        the last number given to a ticket
--   virtual_time    for each lane, the counter that a newcomer is lifted to
--   granted_at      the last grant; contended_at: the last moment at which anyone waited
--   shortage        what the last blocked ticket lacked
--   running         tickets of the main lane that run; running_price: the sum of their prices
--   held, priced    of recent tickets: their time, by their share of an engine; and their prices.
--                   Both were last faded at `measured_at`
--   paid, paid_at, debtors_weight  the clock of debts (light.lua)
--   turns           live tickets that return; evicted: those of them that are set aside
--   reread_at       when the next of those is due
--   token_rate      mean tokens a second of one sequence
--   reports_cache   whether its engines tell how much of a prompt was cached
--   engines         id -> what dispatch needs to know of an engine:
--     state              open; drain (no new tickets); coming (tickets wait for it to load); closed;
--                        none once it has left and tickets still run on it
--     load_seconds       how long it last took to load
--     slots, reserved    how many it has, and how many of them are kept for newcomers
--     idle_slots         how many the idle lane may fill beside a pacer; none means `slots`
--     used, idle_used    slots in use, and those of them in the idle lane
--     kv_tokens          its cache's size; none if it works by slots alone
--     ram_tokens         the size of its cache in RAM, if it has one
--     prices             what its pacer has learnt (policy/costs.py)
--     layout             its CacheLayout (policy/engine_card.py), if not every token costs the same
--     memory             cache tokens counted for running tickets; idle_memory: in the idle lane
--     turn_memory        the part of that of tickets that return
--     script_memory      and of heavy tickets that do not
--     large              running tickets that are not short; growth: their memory beyond its estimate
--     long_prompts       the operator's long_prompts_at_once
--     paced              it has a pacer
--     borrowed           a member runs it
--     long_lanes, short_lanes  its readers of long prompts, and of others
--     passed             since; and by class, the slots and memory of tickets that passed the first (room.lua)
--     churn              all tokens that tickets which do not return have ever left in its cache
--     emptied_at         when it last went down
--
-- CONVERSATION: what a finished prompt left in an engine's cache.
--   prefix_hashes, size  its ticket's; tokens: its real size
--   engine, at      where and when it ended; churn: that engine's at the time
--   entry           its member of `cached`, if it was expected to return
--
-- ENGINE RECORD: what workers have published (EngineCard in policy/engine_card.py).
--   id name pool slots reserved idle_slots kv_tokens ram_tokens layout long_prompts paced prices up lease
--   card            JSON with the rest of the card
--   workers         process -> whether the engine answers it; left_at: when the last one left
--
-- Records are read once, changed in memory, and written back by `save`.

local call, N, version = require('call'), require('numbers'), require('version')
local records, prefix = {}, call.prefix

if not version.take_over() then error({err = 'OTHER_QUEUE another release is using the queue'}) end

local scopes, pools, pool_list, tickets, changed_tickets, grants = {}, {}, {}, {}, {}, {}
local as_stored = {} -- by pool; one that has not changed is not written again
local standings = {} -- by ticket, since a request asks for its own some thirty times
local wake -- when time alone will let a waiting ticket start

local function zeroed(record, names)
  for name in names:gmatch('%S+') do record[name] = record[name] or 0 end
  return record
end

-- Takes out of a scope all that belonged to the tickets of another version of the queue. What it has
-- spent stays.
local function without_tickets(scope)
  zeroed(scope, 'requests tokens spent held idle_spent idle_held')
  scope.spent, scope.idle_spent = scope.spent - scope.held, scope.idle_spent - scope.idle_held
  for name in ('running waiting held idle_running idle_waiting idle_held'):gmatch('%S+') do scope[name] = 0 end
  scope.batch_running, scope.batch_waiting, scope.holds = nil, nil, nil
  scope.lanes, scope.queue = {}, version.OURS
  return scope
end

function records.scope(id)
  if not scopes[id] then
    local packed = redis.call('GET', prefix .. 'state:' .. id)
    local record = packed and cmsgpack.unpack(packed) or {id = id, log = '', day = call.today}
    scopes[id] = record.queue == version.OURS and record or without_tickets(record)
  end
  return scopes[id]
end

function records.new_engine()
  return zeroed({}, 'slots reserved used idle_used memory idle_memory turn_memory script_memory '
    .. 'large growth long_lanes short_lanes churn')
end

local function new_pool(name)
  local pool = {name = name, engines = {}, virtual_time = {main = 0, idle = 0}}
  pool.granted_at, pool.paid_at = call.now, call.now
  return zeroed(pool, 'waiting idle_waiting sequence running running_price paid debtors_weight turns evicted')
end

function records.pool(name)
  if not pools[name] then
    local packed = redis.call('HGET', prefix .. 'pools', name)
    local record = packed and cmsgpack.unpack(packed) or new_pool(name)
    pools[name], pool_list[#pool_list + 1] = record, record
  end
  return pools[name]
end

-- How many GPUs' time the pool has to give. While it has none, it is taken to have one.
function records.open_engines(pool)
  local count = 0
  for _, engine in pairs(pool.engines) do
    if engine.state == 'open' and not engine.borrowed then count = count + 1 end
  end
  return math.max(count, 1)
end

function records.touched_pools()
  return pool_list
end

-- Reads every pool. Those that the script does not change are not written back.
function records.read_all_pools()
  for _, name in ipairs(redis.call('HKEYS', prefix .. 'pools')) do
    if not pools[name] then as_stored[records.pool(name)] = cmsgpack.pack(pools[name]) end
  end
  return pools
end

function records.find_ticket(id)
  if tickets[id] == nil then
    local packed = redis.call('HGET', prefix .. 'tickets', id)
    tickets[id] = packed and cmsgpack.unpack(packed)
  end
  return tickets[id]
end

function records.keep_ticket(ticket)
  tickets[ticket.id], changed_tickets[ticket.id] = ticket, ticket
end

function records.delete_ticket(ticket)
  tickets[ticket.id], changed_tickets[ticket.id], grants[ticket.id] = false, nil, nil
  call.gather('HDEL', prefix .. 'tickets', ticket.id)
  call.gather('HDEL', prefix .. 'owned:' .. ticket.process, ticket.id)
end

-- Returns a scope's or a pool's `running` or `waiting` count for one lane. The lanes are counted separately,
-- so that a backlog in the idle lane does not hold up a user's chat.
function records.in_lane(holder, what, lane)
  local idle = holder['idle_' .. what]
  return lane == 'idle' and idle or holder[what] - idle
end

function records.add_in_lane(holder, what, lane, change)
  holder[what] = holder[what] + change
  if lane == 'idle' then holder['idle_' .. what] = holder['idle_' .. what] + change end
end

function records.slots_taken(ticket)
  return ticket.width * (ticket.batch or 1)
end

function records.engine_of(ticket)
  return records.pool(ticket.pool).engines[ticket.engine]
end

local function has(list, wanted)
  for _, one in ipairs(list) do
    if one == wanted then return true end
  end
  return false
end

function records.serves(ticket, engine_id)
  if ticket.avoided and has(ticket.avoided, engine_id) then return false end
  local engine = records.pool(ticket.pool).engines[engine_id]
  if engine and engine.borrowed and not ticket.may_borrow then return false end
  return not ticket.only or has(ticket.only, engine_id)
end

-- The user's standing in the ticket's lane and pool, and the user.
function records.standing_of(ticket)
  local known = standings[ticket] -- a spent quota may have moved the ticket to the idle lane since
  if known and known.kind == ticket.lane then return known, scopes[ticket.user] end
  local user, name = records.scope(ticket.user), ticket.lane .. ':' .. ticket.pool
  user.lanes[name] = user.lanes[name]
    or zeroed({name = name, kind = ticket.lane, pool = ticket.pool}, 'counter waiting waiting_price evicted live')
  standings[ticket] = user.lanes[name]
  return user.lanes[name], user
end

-- Likewise their line. It is stored in the same table.
records.line_of = records.standing_of

-- The habits of whoever sent the ticket: a front end's people each have their own.
function records.habits_of(ticket)
  if not ticket.person then return (records.standing_of(ticket)) end
  local by_name, name = records.scope(ticket.person).lanes, ticket.lane .. ':' .. ticket.pool
  by_name[name] = by_name[name] or {}
  return by_name[name]
end

-- The slots that whoever sent the ticket has in its lane.
function records.running_tickets(ticket)
  return records.in_lane(records.scope(ticket.person or ticket.user), 'running', ticket.lane)
end

-- Their tickets there, running or waiting, with this one, which has just arrived or left an engine.
function records.live_tickets(ticket)
  if not ticket.person then return records.line_of(ticket).live end
  return 1 + records.running_tickets(ticket) + records.in_lane(records.scope(ticket.person), 'waiting', ticket.lane)
end

-- What a ticket has waited for longest, and for how long.
function records.longest_wait(ticket)
  local present = (ticket.granted or call.now) - (ticket.waited_since or ticket.admitted or call.now)
  return ticket.waited_most and ticket.waited_most[2] > present and ticket.waited_most or {ticket.waited_for, present}
end

-- Notes what is now short for a waiting ticket.
function records.note_wait(ticket, cause)
  if ticket.waited_for == cause then return end
  if ticket.waited_for then ticket.waited_most, ticket.waited_since = records.longest_wait(ticket), call.now end
  ticket.waited_for = cause
  records.keep_ticket(ticket)
end

local LIGHT, HEAVY, IDLE = 0, 1, 2 -- an engine's priorities

local function priority_of(ticket)
  if ticket.lane == 'idle' then return IDLE end
  return ticket.light and LIGHT or HEAVY
end

-- "ATTEMPT ENGINE JSON", read by Grant in store/queue.py. The attempt lets a process ignore a late
-- message about an earlier grant.
local function grant_text(ticket)
  if not ticket.engine then return '' end
  local pool = records.pool(ticket.pool)
  local engine = pool.engines[ticket.engine]
  -- Ask the process to report the first token of every prompt that is not small, even if it is not a reader,
  -- because that report corrects the prompt's estimated size.
  local corrects = ticket.memory and ticket.tokens - ticket.cached > N.SMALL_PROMPT and 1 or nil
  local history = ticket.history or {}
  return ticket.attempt .. ' ' .. ticket.engine .. ' ' .. cjson.encode({
    parts = ticket.batch, prompt_lanes = ticket.prompt_lanes or corrects,
    waited_for = ticket.waited_for and records.longest_wait(ticket)[1],
    priority = (engine.kv_tokens or engine.paced) and priority_of(ticket),
    skips_ram = engine.ram_tokens and not ticket.returns,
    cached = pool.reports_cache and ticket.cached or nil, paced = engine.paced, light = ticket.light,
    earlier_tokens = history.tokens, cache_needed = history.cache_needed,
    pause_seconds = history.at and math.max((ticket.admitted or call.now) - history.at, 0) / 1000,
  })
end

-- Tells the ticket's process about its grant: in the script's answer if that process is the caller, and
-- otherwise through its inbox. `text` is given when a grant from an earlier script is being repeated.
function records.announce_grant(ticket, text)
  if ticket.process == call.caller then
    grants[ticket.id] = text or ''
  else
    redis.call('PUBLISH', prefix .. 'inbox:' .. ticket.process, 'grant ' .. ticket.id .. ' ' .. grant_text(ticket))
  end
end

function records.wake_at(moment)
  wake = math.min(wake or moment, moment)
end

-- Writes back what has changed, and adds the caller's grants and `wake_in` to its answer.
function records.save(result)
  for id, ticket in pairs(changed_tickets) do
    local text = grant_text(ticket)
    grants[id] = grants[id] and text ~= '' and text or nil
    call.gather('HSET', prefix .. 'tickets', id, cmsgpack.pack(ticket))
    call.gather('HSET', prefix .. 'owned:' .. ticket.process, id, text)
  end
  call.write_gathered()
  for id, record in pairs(scopes) do
    redis.call('SET', prefix .. 'state:' .. id, cmsgpack.pack(record), 'PX', '604800000')
  end
  for name, record in pairs(pools) do
    local packed = cmsgpack.pack(record)
    if packed ~= as_stored[record] then redis.call('HSET', prefix .. 'pools', name, packed) end
  end
  result.grants, result.wake_in = grants, wake and math.max(wake - call.now, 1)
  return result
end

function records.finish(result)
  return cjson.encode(records.save(result))
end

return records
