-- Adds one process's counts to the metrics.
-- In:  {sample: amount}
--#include state

for sample, amount in pairs(args) do redis.call('HINCRBYFLOAT', prefix .. 'metrics', sample, amount) end
return '{}'
