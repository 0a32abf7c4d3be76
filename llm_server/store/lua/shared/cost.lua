-- What a ticket counts as against limits: its tokens, at the rates that were fixed when it was
-- made. Rates in config/settings.py has the same formula. prices.lua has its cost in fair order.

local cost = {}

local EACH_ONCE, ROUNDING, MILLION = { input = 1, output = 1 }, 1e-6, 1e6

-- A budget counts in millionths of money. All other limits count tokens.
function cost.rates(ticket, kind)
  return kind == 'budget' and ticket.price_rates or ticket.rates or EACH_ONCE
end

-- With this many tokens in each of its replies.
function cost.of(ticket, rates, output)
  local exact = ticket.prompt * rates.input + output * ticket.sequences * rates.output
  exact = exact + (ticket.audio_seconds or 0) * (rates.minute or 0) * MILLION / 60
  return exact > 0 and math.ceil(exact - ROUNDING) or 0
end

-- The longest replies with which it costs no more than `amount`.
function cost.output_within(ticket, rates, amount)
  if rates.output == 0 then return math.huge end
  local for_replies = amount - ticket.prompt * rates.input
  return math.floor(for_replies / rates.output / math.max(ticket.sequences, 1) + ROUNDING)
end

return cost
