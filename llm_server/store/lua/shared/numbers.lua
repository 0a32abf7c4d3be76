-- Every number that the queue's rules use, with its reason. Times are in milliseconds.
-- A STEP is the part of the way that a running mean moves towards each new sample.

local costs = require('costs') -- those that Python needs too, from policy/costs.py

return {
  -- WHO IS CHATTING
  USE_MEMORY = 60000, -- recent use fades by a factor of e in this time; a user counts as chatting for this long after a chat request
  CHAT_USE = 60000, -- tokens of recent use: a 6,000-token history every 7 s stays below it
  LEAST_USE = 1000, -- for each request, so that many tiny ones are heavy use too
  CHAT_PROMPT = 16384, CHAT_OUTPUT = 8192, -- tokens; more would keep other chat waiting
  CHAT_REQUESTS = 3, CHAT_CHOICES = 4, -- at a time; a chat app asks for a title and tags beside its reply
  -- MEMORY, in tokens
  -- What heavy users must leave free for chat. It fits one long chat history, but takes only a part of a small cache.
  RESERVE = 8192, RESERVE_PART = 1 / 8,
  GROWTH = 256, -- what a reply may make between two heartbeats; so much is counted and charged in advance
  -- Clients' output limits are far above real lengths. So we assume this length until a user has had a reply, and
  -- then go by their longest, which fades with each later one.
  UNKNOWN_REPLY = 1000, PEAK_FADE = 0.8,
  LONG_REPLY = 2048, -- a longer one would keep the reserve from newcomers for minutes
  SURE_SHARE = 0.75, -- of a prompt's estimated size: its real size is hardly ever less
  -- PROMPTS
  SMALL_PROMPT = costs.SMALL_PROMPT,
  LONG_PROMPT = 2048, -- uncached tokens; more take several steps on most cards
  PACED_READERS = 2, -- long prompts beside a pacer: one is being read, and the next is at hand
  QUIET_READERS = 4, -- without a pacer, while nobody chats: their chunks fill half of a step
  LONGEST_READING = 30000, -- a prompt that takes longer no longer counts as a reader, so a stuck one blocks nobody
  -- For a user's real tokens per estimated one. A chat template's own tokens say nothing about their text, and one
  -- odd prompt must not set it beyond a factor of four.
  MEASURABLE_PROMPT = 128, TEMPLATE_TOKENS = 384, MOST_DENSITY = 4, DENSITY_STEP = 0.2,
  -- CONVERSATIONS
  CONVERSATIONS = 16, CONVERSATION_MEMORY = 1800000, -- remembered for each user; caches forget sooner
  TRUSTED_HITS = 0.4, HITS_STEP = 0.5, -- two misses in a row, and a user's cache hits are no longer expected
  -- The share of a user's prompts that must continue a conversation, for memory to be kept. A new user falls below
  -- it with their third prompt that does not.
  RETURNING = 0.3, FIRST_RETURNS = 0.6, RETURNS_STEP = 0.25,
  KEEP = 3000, -- how long a conversation's memory is kept for its next turn; most of an agent's tool calls take less
  -- How long a conversation may keep its memory in all: about a dozen turns, enough to repay reading the
  -- prompt. It is under half of the two minutes over which docs/fairness.md promises that nobody starves.
  STAY = 55000,
  MOST_KEPT = 32, -- the most conversations that one engine keeps memory for; each grant looks at all of them
  -- FAIR ORDER
  -- After this long, the count of tickets that passed the first in fair order starts again, so that a few
  -- long replies cannot block all further passing.
  PASSED_MEMORY = 60000,
  LOOKAHEAD = 3, -- the chat tickets, and the users behind the first, that are tried for one grant
  MOST_SKIPPED = 64, -- users who are skipped because an engine does not serve their model
  -- EXPECTED WAITS
  TOKEN_RATE = 20, RUN_SECONDS = 5, -- a reply's tokens a second and its duration, until the pool has measured them
  PACE_STEP = 0.1, PACE_MEMORY = 30000, -- a line's pace goes by its last ten starts or so, unless they are this old
}
