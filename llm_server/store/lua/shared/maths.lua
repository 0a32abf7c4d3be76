local maths = {}

-- Moves a running mean towards a new sample.
function maths.blend(mean, sample, share)
  return mean and mean + (sample - mean) * share or sample
end

function maths.clamp(value, low, high)
  return math.max(low, math.min(value, high))
end

return maths
