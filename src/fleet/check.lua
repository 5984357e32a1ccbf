-- Runs every command that the other scripts use, on keys of its own.

local hash, sorted = KEYS[1], KEYS[2]
for _, call in ipairs({
  { 'TIME' },
  { 'EXISTS', hash },
  { 'HGET', hash, 'a' },
  { 'HMGET', hash, 'a' },
  { 'HGETALL', hash },
  { 'ZMSCORE', sorted, 'a' },
  { 'ZRANGE', sorted, 0, 0 },
  { 'PEXPIRE', hash, 1 },
  { 'DEL', hash },
  { 'HDEL', hash, 'a' },
  { 'ZREM', sorted, 'a' },
  -- These come last, and are undone, so that a failure leaves nothing behind.
  { 'HSET', hash, 'a', 1 },
  { 'DEL', hash },
  { 'ZADD', sorted, 1, 'a' },
  { 'DEL', sorted },
}) do
  local reply = redis.pcall(unpack(call))
  if type(reply) == 'table' and reply.err then return redis.error_reply(reply.err .. ' (' .. call[1] .. ')') end
end
