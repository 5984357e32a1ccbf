-- Stores one replica's changes of overrides, and returns all that are stored if it has not seen them.
-- docs/fleet.md has the format of the key.

local key, seen_epoch, seen_version, new_epoch = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
local HOUR, DAY = 3600000, 86400000
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local epoch, version = unpack(redis.call('HMGET', key, 'epoch', 'version'))
if not epoch then
  epoch, version = new_epoch, now
  redis.call('HSET', key, 'epoch', epoch, 'version', version)
end
version = tonumber(version)
local has_losses = epoch ~= seen_epoch or version < seen_version

-- Versions follow the clock, so that the later of two changes is known even after the key has been lost.
if #ARGV > 3 then
  version = math.max(version + 1, seen_version + 1, now)
  redis.call('HSET', key, 'version', version)
end
-- Each change is a tenant, a lifetime that is negative for none, the limits, and the version that set it, which
-- is zero unless it restores what the server has lost. A removal has empty limits, and is kept for a while.
for i = 4, #ARGV, 4 do
  local field, lifetime, limits, set_in = 't' .. ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2], tonumber(ARGV[i + 3])
  if limits == '' then lifetime = HOUR end
  local stored = set_in > 0 and redis.call('HGET', key, field)
  if not stored or cmsgpack.unpack(stored)[1] < set_in then
    local expiry = lifetime < 0 and -1 or now + lifetime
    redis.call('HSET', key, field, cmsgpack.pack({ set_in > 0 and set_in or version, expiry, limits }))
  end
end
redis.call('PEXPIRE', key, DAY)
if not has_losses and version == seen_version then return { epoch, version, 0, false } end

local stored, live = redis.call('HGETALL', key), {}
for i = 1, #stored, 2 do
  if stored[i]:sub(1, 1) == 't' then
    local set_in, expiry, limits = unpack(cmsgpack.unpack(stored[i + 1]))
    if expiry >= 0 and expiry <= now then
      redis.call('HDEL', key, stored[i])
    else
      live[#live + 1] = { stored[i]:sub(2), set_in, expiry < 0 and -1 or expiry - now, limits }
    end
  end
end
return { epoch, version, has_losses and 1 or 0, live }
