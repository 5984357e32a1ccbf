-- One replica's tick: takes its report, and grants its lease. docs/fleet.md has the format of the keys.
-- Replicas of different releases share them, so a field may be added at the end but never changed.

local leases_key, reports_key, demands_key = KEYS[1], KEYS[2], KEYS[3]
local EXPIRY, WARM_UNTIL, TICK, GRANTED, HELD, CEILING, DEMAND, MET, UNMET_WEIGHT, WEIGHT =
  1, 2, 3, 4, 5, 6, 7, 8, 9, 10

local id, numbers, names, demands = ARGV[1], {}, {}, {}
for i = 2, 10 do numbers[i - 1] = tonumber(ARGV[i]) end
local lifetime, tick, using, fallback, ceiling, demand, met, unmet_weight, weight = unpack(numbers)
for i = 11, #ARGV, 2 do
  names[#names + 1], demands[#demands + 1] = ARGV[i], tonumber(ARGV[i + 1])
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- The leases that are in force, this replica's apart.
local leases, lapsed, last = {}, {}, nil
local stored = redis.call('HGETALL', leases_key)
for i = 1, #stored, 2 do
  local lease = cmsgpack.unpack(stored[i + 1])
  if stored[i] == id and lease[TICK] >= tick then
    -- It was held up on a connection that has been given up, and would say too little is in use.
    return redis.error_reply('ERR a later report has been taken')
  elseif lease[EXPIRY] <= now then
    lapsed[#lapsed + 1] = stored[i]
  elseif stored[i] == id then
    last = lease
  else
    leases[stored[i]] = lease
  end
end

local held_by_others, warm_until, last_expiry = 0, last and last[WARM_UNTIL], now + lifetime
for _, lease in pairs(leases) do
  held_by_others = held_by_others + lease[HELD]
  warm_until = math.max(warm_until or 0, lease[WARM_UNTIL])
  last_expiry = math.max(last_expiry, lease[EXPIRY])
end
-- Without a lease on record, there may be replicas at work that have yet to report.
warm_until = warm_until or now + lifetime / 3
local mine = { now + lifetime, warm_until, tick, 0, 0, ceiling, demand, met, unmet_weight, weight }
leases[id] = mine

local replicas, idle, sums = 0, 0, { [DEMAND] = 0, [MET] = 0, [UNMET_WEIGHT] = 0, [WEIGHT] = 0 }
for _, lease in pairs(leases) do
  replicas, ceiling = replicas + 1, math.min(ceiling, lease[CEILING])
  if lease[DEMAND] == 0 then idle = idle + 1 end
  for field = DEMAND, WEIGHT do sums[field] = sums[field] + lease[field] end
end

-- An idle replica keeps a slot for its next request, if all such come to a twentieth at most.
local standby = idle * 20 <= ceiling and 1 or 0
local shared = ceiling - standby * idle

-- The level is the slots per weight at which they run out. Replicas split their demand at the last
-- level that they heard, so this is one step of Newton's method. It is negative if there are enough.
local level, due = -1, function(lease) return lease[DEMAND] + (shared - sums[DEMAND]) / replicas end
if sums[DEMAND] > shared then
  level = shared / sums[WEIGHT]
  if sums[UNMET_WEIGHT] > 0 then level = math.max(level, (shared - sums[MET]) / sums[UNMET_WEIGHT]) end
  local scale = shared / math.max(sums[MET] + level * sums[UNMET_WEIGHT], 1e-9)
  due = function(lease) return (lease[MET] + level * lease[UNMET_WEIGHT]) * scale end
end
local function target_of(lease) return due(lease) + (lease[DEMAND] == 0 and standby or 0) end

-- Rounded in a row, so that the targets add up. The row shifts now and then, so that fractions of a
-- slot go round.
local start = 0.001 + (math.floor(now / lifetime) % 1000 * 0.618034) % 0.998
for other, lease in pairs(leases) do
  if other < id then start = start + target_of(lease) end
end
local target = math.floor(start + target_of(mine)) - math.floor(start)
local kept = last and last[GRANTED] or 0
if now < warm_until then
  -- What it has in use stands for the lease that may have been lost.
  target, kept = math.min(target, math.max(using, fallback)), math.max(kept, using)
end
mine[GRANTED] = math.min(target, math.max(ceiling - held_by_others, kept))
-- A slot that is taken away stays held until the replica reports that it has let go of it.
mine[HELD] = math.max(mine[GRANTED], using)

-- Each tenant's total is the sum of the reports. If any key has been evicted, both start again.
if redis.call('EXISTS', leases_key, reports_key, demands_key) < 3 then
  redis.call('DEL', reports_key, demands_key)
end

-- Replaces a replica's report in the totals, and returns the new totals of the names in it.
local function replace_report(replica, new_names, new_demands)
  local listed, changes = {}, {}
  local function change(some_names, some_demands, sign)
    for i, name in ipairs(some_names) do
      if not changes[name] then listed[#listed + 1] = name end
      changes[name] = (changes[name] or 0) + sign * some_demands[i]
    end
  end
  change(new_names, new_demands, 1)
  local old = redis.call('HGET', reports_key, replica)
  if old then
    old = cmsgpack.unpack(old)
    change(old[1], old[2], -1)
  end
  if #listed == 0 then return {} end

  local totals, set, unset = redis.call('HMGET', demands_key, unpack(listed)), {}, {}
  for i, name in ipairs(listed) do
    totals[i] = (tonumber(totals[i]) or 0) + changes[name]
    if totals[i] <= 0 then
      unset[#unset + 1] = name
    elseif changes[name] ~= 0 then
      set[#set + 1], set[#set + 2] = name, totals[i]
    end
  end
  if #set > 0 then redis.call('HSET', demands_key, unpack(set)) end
  if #unset > 0 then redis.call('HDEL', demands_key, unpack(unset)) end
  if #new_names > 0 then
    redis.call('HSET', reports_key, replica, cmsgpack.pack({ new_names, new_demands }))
  else
    redis.call('HDEL', reports_key, replica)
  end
  return { unpack(totals, 1, #new_names) }
end

redis.call('HSET', leases_key, id, cmsgpack.pack(mine))
for _, replica in ipairs(lapsed) do
  replace_report(replica, {}, {})
  if replica ~= id then redis.call('HDEL', leases_key, replica) end
end
local totals = replace_report(id, names, demands)
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, last_expiry - now) end
return { mine[GRANTED], replicas, ceiling, tostring(level), totals }
