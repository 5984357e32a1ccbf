-- Stores one replica's changes of overrides, and returns all that are in force if it has not seen them.
-- docs/fleet.md has the format of the key.

local key, seen_epoch, seen_version, new_epoch = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
local HOUR, DAY = 3600000, 86400000
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local epoch, version = unpack(redis.call('HMGET', key, 'epoch', 'version'))
if not epoch then
  epoch, version = new_epoch, 0
  redis.call('HSET', key, 'epoch', epoch, 'version', version)
end
version = tonumber(version)

-- Each change is a tenant, a lifetime that is negative for none, the limits, and whether it only restores what
-- the server has lost. A removal has empty limits, and is kept for a while so that no restoring undoes it.
for i = 4, #ARGV, 4 do
  local field, lifetime, limits = 't' .. ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2]
  if limits == '' then lifetime = HOUR end
  version = version + 1
  if ARGV[i + 3] == '0' or not redis.call('HGET', key, field) then
    redis.call('HSET', key, field, cmsgpack.pack({ version, lifetime < 0 and -1 or now + lifetime, limits }))
  end
end
if #ARGV > 3 then redis.call('HSET', key, 'version', version) end
redis.call('PEXPIRE', key, DAY)
if epoch == seen_epoch and version == seen_version then return { epoch, version, false } end

local stored, in_force = redis.call('HGETALL', key), {}
for i = 1, #stored, 2 do
  if stored[i]:sub(1, 1) == 't' then
    local set_in, expiry, limits = unpack(cmsgpack.unpack(stored[i + 1]))
    if expiry >= 0 and expiry <= now then
      redis.call('HDEL', key, stored[i])
    elseif limits ~= '' then
      in_force[#in_force + 1] = { stored[i]:sub(2), set_in, expiry < 0 and -1 or expiry - now, limits }
    end
  end
end
return { epoch, version, in_force }
