-- Every number that the queue's rules use, with its reason. Times are in milliseconds.

local costs = require('costs') -- those that Python needs too, from policy/costs.py

return {
  -- WHO IS CHATTING
  USE_MEMORY = 60000, -- recent use fades by a factor of e in this time, and so long somebody counts as chatting
  CHAT_USE = 60000, -- tokens of recent use: a 6,000-token history every 7 s stays below it
  LEAST_USE = 1000, -- for each request, so that many tiny ones are heavy use too
  CHAT_PROMPT = 16384, CHAT_OUTPUT = 8192, -- tokens; more would keep other chat waiting
  CHAT_REQUESTS = 3, CHAT_CHOICES = 4, -- at a time; a chat app asks for a title and tags beside its reply
  -- MEMORY, in tokens
  RESERVE = 8192, -- that heavy users leave to chat, but at most an eighth of the cache: one long history
  GROWTH = 256, -- what a reply may make between two heartbeats
  UNKNOWN_REPLY = 1000, -- is assumed until a user has had one. Clients' limits are far above their replies
  LONG_REPLY = 2048, -- a longer one would keep the reserve from newcomers for minutes
  SURE_SHARE = 0.75, -- of a prompt's estimated size: its real size is hardly ever less
  -- PROMPTS
  SMALL_PROMPT = costs.SMALL_PROMPT,
  LONG_PROMPT = 2048, -- uncached tokens; more take several steps on most cards
  PACED_READERS = 2, -- long prompts beside a pacer: one is being read, and the next is at hand
  QUIET_READERS = 4, -- without a pacer, while nobody chats: their chunks fill half of a step
  LEAST_READING = 10000, STUCK_FACTOR = 3, -- a prompt is stuck after this long, and this multiple of the usual time
  MEASURABLE_PROMPT = 128, TEMPLATE_TOKENS = 384, -- a chat template's own tokens say nothing about a user's text
  -- CONVERSATIONS
  CONVERSATIONS = 16, CONVERSATION_MEMORY = 1800000, -- remembered for each user; caches forget sooner
  TRUSTED_HITS = 0.4, -- two misses in a row, and a user's cache hits are no longer expected
  RETURNING = 0.3, -- the share of a user's prompts that must continue a conversation, for memory to be kept
  KEEP = 3000, -- for the next turn: most of an agent's tools take less
  STAY = 55000, -- about a dozen turns, which repay reading the prompt; and under half of two minutes
  MOST_KEPT = 32, -- on one engine. Each grant looks at them all
  -- FAIR ORDER
  LEAD_HALF_LIFE = 30000, -- of a user's lead, while they are away: old work is not held against them
  PASSED_MEMORY = 60000, -- then those who passed are counted anew, so that long replies do not end all passing
  LOOKAHEAD = 3, -- the chat tickets, and the users behind the first, that are tried for one grant
  MOST_SKIPPED = 64, -- users who are skipped because an engine does not serve their model
  -- UNTIL THE POOL HAS MEASURED THEM
  TOKEN_RATE = 20, READING_RATE = 2000, -- tokens a second, of one reply and of one prompt
  RUN_SECONDS = 5,
}
