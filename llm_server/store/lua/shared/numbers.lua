-- Every number that the queue's rules use, with its reason. Times are in milliseconds, and GPU time
-- is in seconds. A STEP is the part of the way that a running mean moves towards each new sample.

local costs = require('costs') -- those that Python needs too, from policy/costs.py

return {
  -- WHO IS LIGHT
  LIGHT_SHARE = 1 / 2, -- of an engine's time, for all light work. The rest goes in fair order
  BURST = 8, -- GPU time by which a light user may be ahead of their share: a long turn of an agent
  MOST_DEBT = 16, -- so a user is light again within a minute or so of ending their script
  CHATTING = 60000, -- a user counts as chatting for this long after a light request
  -- MEMORY, in tokens
  -- What long prompts must leave free for short ones. It takes only a part of a small cache.
  RESERVE = 8192,
  RESERVE_PART = 1 / 8,
  MOST_PREEMPTED = 1 / 4, -- of the cache: what light tickets may take from scripts, beside a pacer
  FEW_OPEN = 3, -- with more requests open, a user is no newcomer, and leaves the reserve alone
  -- What a reply may make between two heartbeats. It is counted and charged in advance.
  GROWTH = 256,
  -- Clients' output limits are far above real lengths. So we assume this length until a user has
  -- had a reply, and then go by their longest, which fades with each later one.
  UNKNOWN_REPLY = costs.USUAL_REPLY,
  PEAK_FADE = 0.8,
  LONG_REPLY = 2048, -- a longer one would keep the reserve from newcomers for minutes
  SURE_SHARE = 0.75, -- of a prompt's estimated size: its real size is hardly ever less
  -- PROMPTS
  SMALL_PROMPT = 512, -- uncached tokens; a prompt of no more is read in a step or two
  LONG_PROMPT = 2048, -- uncached tokens; more take several steps on most cards
  PACED_READERS = 2, -- long prompts beside a pacer: one is being read, and the next is at hand
  QUIET_READERS = 4, -- without a pacer, while nobody chats: their chunks fill half of a step
  -- After this long, a prompt no longer counts as a reader, so a stuck one blocks nobody.
  LONGEST_READING = 30000,
  -- For a user's real tokens per estimated one. A chat template's own tokens say nothing about
  -- their text, and one odd prompt must not set it beyond a factor of four.
  TEMPLATE_TOKENS = 384,
  MOST_DENSITY = 4,
  DENSITY_STEP = 0.2,
  -- CONVERSATIONS
  CONVERSATIONS = 16, -- that are remembered for each user
  CONVERSATION_MEMORY = 1800000, -- for this long
  REWRITTEN_HASHES = 2, -- agents often rewrite the end of their last prompt. These cover 6% of it
  -- After two misses in a row, we expect no hits of a user.
  TRUSTED_HITS = 0.4,
  HITS_STEP = 0.5,
  -- The share of a user's prompts that must continue a conversation, for us to expect that a new
  -- one will return. A new user falls below it with their third prompt that does not.
  RETURNING = 0.3,
  FIRST_RETURNS = 0.6,
  RETURNS_STEP = 0.25,
  MOST_CACHED = 500, -- conversations that are listed for one engine's cache
  ACTIVE = 180000, -- a conversation that has paused for longer may be evicted without ado
  -- Of an engine's time, what goes to reading evicted conversations while cached ones have turns.
  REREAD_SHARE = 1 / 5,
  QUICK_REREAD = 2, -- GPU time; a light user's conversation that takes no more never waits for that
  LONGEST_EVICTION = 300000, -- then it is read all the same: half of the usual `max_wait_seconds`
  -- FAIR ORDER
  -- After this long, the count of tickets that passed the first in fair order starts again, so that
  -- a few long replies cannot block all further passing.
  PASSED_MEMORY = 60000,
  LOOKAHEAD = 3, -- the light tickets that are tried for one grant
  MOST_SKIPPED = 64, -- users who are skipped because an engine does not serve their model
  -- EXPECTED WAITS
  TOKEN_RATE = 20, -- a reply's tokens a second, until that is measured
  RUN_SECONDS = 5, -- and its duration
  STRETCH_MEMORY = 60000, -- a ticket that ended this long ago counts less by a factor of e
  PACE_STEP = 0.1, -- a line's pace goes by its last ten starts
  PACE_MEMORY = 30000, -- unless they are this old
}
