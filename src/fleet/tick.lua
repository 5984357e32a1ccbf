-- One replica's tick: takes its report, and grants its lease. docs/fleet.md has the format of the keys.
-- Replicas of different releases share them, so a field may be added at the end but never changed.
--
-- Classes go by strict priority after reservations, and lower ones with demand keep the promotion share. A tenant's
-- weight is split among the replicas by its demand at each, and divided by what a second of a slot costs it there.
-- Headroom is spread evenly, and moves to where a request waits for it. Some unneeded slots stay unleased, so that
-- a burst gets them in one exchange, and a quiet replica keeps one on standby.

local leases_key, reports_key, demands_key = KEYS[1], KEYS[2], KEYS[3]
local EXPIRY, WARM_UNTIL, TICK, GRANTED, HELD, CEILING, DEMAND, MET, UNMET_WEIGHT, WEIGHT =
  1, 2, 3, 4, 5, 6, 7, 8, 9, 10
-- A lease without CLASSES has all its demand in the default class.
local WANTS_STANDBY, EMPTY_HANDED, LOG_PRICES, PRICES, OPEN_GRANTED, OPEN_HELD, CLASSES = 11, 12, 13, 14, 15, 16, 17
local DEFAULT_CLASS, TOP_CLASS = 2, 4

-- The report.

local position = 0
local function text()
  position = position + 1
  return ARGV[position]
end
local function number() return tonumber(text()) or 0 end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A lifetime of zero gives the lease back.
local id, lifetime, tick, using, fallback, ceiling = text(), number(), number(), number(), number(), number()
local mine = { now + lifetime, 0, tick, 0, 0, ceiling }
for field = DEMAND, PRICES do mine[field] = number() end
local headroom, promotion_share, reserved, in_flight = number(), number(), {}, {}
for class = 1, TOP_CLASS do reserved[class] = number() end
for class = 1, TOP_CLASS do in_flight[class] = number() end
local awaits_slot = {}
for class = 1, TOP_CLASS do awaits_slot[class] = number() == 1 end
for i = 1, number() do
  mine[CLASSES] = mine[CLASSES] or {}
  mine[CLASSES][i] = { number(), number(), number(), number(), number() }
end
-- The last of the names are claims under caps, one for each of `caps`.
local names, demands, capped_in_flight, caps = cmsgpack.unpack(text())
local last_answered, rate_report = number(), text()
local first_claim = #names - #caps + 1

-- The server is slow to turn a Lua number in a command into text, so those in loops are written as integers.
local format = string.format

-- Sums over leases. Every share below is linear in them, so one pass gives this replica's place in a row.

local function new_sum()
  local sum = { replicas = 0, idle = 0, idle_standby = 0, busy_standby = 0, empty_handed = 0,
    log_prices = 0, prices = 0 }
  for class = 1, TOP_CLASS do sum[class] = { demand = 0, met = 0, unmet_weight = 0, weight = 0 } end
  return sum
end
local function add_demand(to, demand, met, unmet_weight, weight)
  to.demand, to.met, to.unmet_weight, to.weight =
    to.demand + demand, to.met + met, to.unmet_weight + unmet_weight, to.weight + weight
end
local function add(sum, lease)
  sum.replicas = sum.replicas + 1
  if lease[DEMAND] == 0 then sum.idle = sum.idle + 1 end
  if lease[WANTS_STANDBY] == 1 then
    local kind = lease[DEMAND] == 0 and 'idle_standby' or 'busy_standby'
    sum[kind] = sum[kind] + 1
  end
  sum.empty_handed = sum.empty_handed + lease[EMPTY_HANDED]
  sum.log_prices, sum.prices = sum.log_prices + lease[LOG_PRICES], sum.prices + lease[PRICES]
  if lease[CLASSES] then
    for _, part in ipairs(lease[CLASSES]) do add_demand(sum[part[1]], part[2], part[3], part[4], part[5]) end
  else
    add_demand(sum[DEFAULT_CLASS], lease[DEMAND], lease[MET], lease[UNMET_WEIGHT], lease[WEIGHT])
  end
end
local function plus(a, b)
  local sum = {}
  for key, value in pairs(a) do sum[key] = type(value) == 'table' and plus(value, b[key]) or value + b[key] end
  return sum
end

local before, own, after, lapsed, last = new_sum(), new_sum(), new_sum(), {}, nil
local held_by_others, open_held_by_others, warm_until, last_expiry = 0, 0, nil, now + lifetime
local stored = redis.call('HGETALL', leases_key)
for i = 1, #stored, 2 do
  local replica, lease = stored[i], cmsgpack.unpack(stored[i + 1])
  if replica == id and lease[TICK] >= tick then
    -- It was held up on a connection that has been given up, and would say too little is in use.
    return redis.error_reply('ERR a later report has been taken')
  elseif lease[EXPIRY] <= now then
    lapsed[#lapsed + 1] = replica
  else
    if lease[WARM_UNTIL] > (warm_until or -1) then warm_until = lease[WARM_UNTIL] end
    if replica == id then
      last = lease
    else
      add(replica < id and before or after, lease)
      held_by_others = held_by_others + lease[HELD]
      open_held_by_others = open_held_by_others + lease[OPEN_HELD]
      if lease[CEILING] < ceiling then ceiling = lease[CEILING] end
      if lease[EXPIRY] > last_expiry then last_expiry = lease[EXPIRY] end
    end
  end
end
-- Without a lease on record, there may be replicas at work that have yet to report.
mine[WARM_UNTIL] = warm_until or now + lifetime / 3
add(own, mine)
local all = plus(plus(before, own), after)

-- Shares are rounded in a row, so that they add up. The row can shift now and then, so that fractions of a
-- slot go round.
local function rounded(share, start)
  start = start + share(before)
  return math.floor(start + share(own)) - math.floor(start)
end
local FIXED, SHIFTING = 0.501, 0.001 + (math.floor(now / math.max(lifetime, 1)) % 1000 * 0.618034) % 0.998

-- Slots that are kept free.

-- Every idle replica keeps a slot for its next request, if all such come to a twentieth at most. Those that
-- have had a request lately may keep a fifth.
local standby_part = math.min(1, ceiling / 5 / math.max(all.idle_standby + all.busy_standby, 1))
local function standby(sum)
  return (all.idle * 20 <= ceiling and sum.idle or sum.idle_standby * standby_part) + sum.busy_standby * standby_part
end
local left = ceiling - standby(all)

-- One slot stays open to all.
local room, unused, allotted = math.max(math.floor(left) - 1, 0), {}, {}
for class = TOP_CLASS, 1, -1 do
  local slots = math.min(reserved[class], room)
  reserved[class] = math.min(slots, all[class].demand)
  unused[class], allotted[class] = math.floor(slots - reserved[class]), reserved[class]
  room, left = room - slots, left - unused[class] - allotted[class]
end
headroom = math.min(headroom, room)
left = left - headroom

-- Headroom goes first to where tenants with nothing in flight are waiting.
local claimed = math.min(headroom, all.empty_handed)
local my_headroom = rounded(function(sum)
  return claimed * sum.empty_handed / math.max(all.empty_handed, 1) + (headroom - claimed) * sum.replicas / all.replicas
end, FIXED)

-- The rest, by strict priority. Lower classes keep the share that promotion would give them.

local function need(class) return all[class].demand - allotted[class] end
for class = TOP_CLASS, 1, -1 do
  local below, rivals = 0, 0
  for lower = 1, class - 1 do
    if need(lower) > 0 then below, rivals = below + need(lower), rivals + 1 end
  end
  local slots = math.min(need(class), left - math.min(below, ceiling * promotion_share, left * rivals / (rivals + 1)))
  allotted[class], left = allotted[class] + slots, left - slots
end

-- A class's level is the slots per weight at which they run out. Replicas split their demand at the last
-- level that they heard, so this is one step of Newton's method. It is negative if there are enough.
local levels, scales, demand = {}, {}, 0
for class = 1, TOP_CLASS do
  local sum, slots, level = all[class], allotted[class], -1
  if sum.demand > slots + 1e-9 then
    level = slots / sum.weight
    if sum.unmet_weight > 0 then level = math.max(level, (slots - sum.met) / sum.unmet_weight) end
    scales[class] = slots / math.max(sum.met + level * sum.unmet_weight, 1e-9)
  end
  levels[class], demand = level, demand + sum.demand
end
local function due(sum, class)
  if levels[class] < 0 then return sum[class].demand end
  return (sum[class].met + levels[class] * sum[class].unmet_weight) * scales[class]
end

-- Half of what nobody needs follows demand. A quarter stays unleased, so that a burst gets it in one exchange.
local by_demand = demand > 0 and left / 2 or 0
local equally = left - by_demand - (all.replicas > 1 and left / 4 or 0)
local target = my_headroom + rounded(function(sum)
  local slots = standby(sum) + equally * sum.replicas / all.replicas
  for class = 1, TOP_CLASS do slots = slots + due(sum, class) + by_demand * sum[class].demand / math.max(demand, 1e-9) end
  return slots
end, SHIFTING)
local my_reserved, my_spare, spare, open_in_flight = {}, my_headroom, headroom, 0
local is_spare_awaited = mine[EMPTY_HANDED] > 0 and mine[EMPTY_HANDED] <= my_headroom
for class = 1, TOP_CLASS do
  local free = rounded(function(sum) return unused[class] * sum.replicas / all.replicas end, FIXED)
  local used = rounded(function(sum) return reserved[class] * due(sum, class) / math.max(allotted[class], 1e-9) end, SHIFTING)
  target, my_reserved[class] = target + free, free + used
  my_spare, spare = my_spare + free + used, spare + unused[class] + reserved[class]
  open_in_flight = open_in_flight + math.max(in_flight[class] - used, 0)
  is_spare_awaited = is_spare_awaited or (awaits_slot[class] and in_flight[class] < used)
end

-- The lease.

local kept, open_kept = last and last[GRANTED] or 0, last and last[OPEN_GRANTED] or 0
if now < mine[WARM_UNTIL] then
  -- What it has in use stands for the lease that may have been lost.
  target, kept = math.min(target, math.max(using, fallback)), math.max(kept, using)
  open_kept = math.max(open_kept, using - my_spare)
end
-- Slots that are open to all never grow at the cost of spare ones, even while others cannot drain to their target.
local open = math.max(math.floor(ceiling - spare + 1e-6) - open_held_by_others, open_kept)
open = math.max(math.min(open, target - my_spare), 0)
mine[GRANTED] = math.min(target, open + my_spare, math.max(ceiling - held_by_others, kept))
if is_spare_awaited and now >= mine[WARM_UNTIL] then
  -- A request that is due a spare slot does not wait for this replica to drain to its target.
  target = math.max(target, open_in_flight + my_spare)
  mine[GRANTED] = math.max(mine[GRANTED], math.min(open_in_flight + my_spare, ceiling - held_by_others))
end
mine[OPEN_GRANTED] = math.min(open, mine[GRANTED])
-- A slot that is taken away stays held until the replica reports that it has let go of it.
mine[HELD], mine[OPEN_HELD] = math.max(mine[GRANTED], using), math.max(mine[OPEN_GRANTED], open_in_flight)

-- The server has lost data if it does not remember the last report that it answered.
local has_losses = last_answered > (last and last[TICK] or 0)
local rates = rate_report and exchange_rates(rate_report, now, lifetime, has_losses) or false

-- Each name's total is the sum of the reports. If any key has been evicted, both start again.

if redis.call('EXISTS', leases_key, reports_key, demands_key) < 3 then
  redis.call('DEL', reports_key, demands_key)
end

-- Replaces a replica's report in the totals, and returns the new totals of the names in it. A claim under
-- a cap is cut to what other replicas leave, but never below what is in flight.
local function replace_report(replica, new_names, new_demands)
  local old, old_names, old_demands = redis.call('HGET', reports_key, replica), {}, {}
  if old then old_names, old_demands = unpack(cmsgpack.unpack(old)) end
  local listed, count, earlier, dropped = { unpack(new_names) }, #new_names, {}, {}
  for i = 1, #old_names do dropped[old_names[i]] = (dropped[old_names[i]] or 0) + old_demands[i] end
  for i = 1, count do
    local name = new_names[i]
    -- A tenant that was forgotten and came back while the report was made can be in it twice.
    if dropped[name] == false then new_demands[i] = 0 end
    earlier[i], dropped[name] = dropped[name] or 0, false
  end
  for name, demand in pairs(dropped) do
    if demand then listed[count + 1], earlier[count + 1], count = name, demand, count + 1 end
  end
  if count == 0 then return {} end

  local totals, set, unset, texts = redis.call('HMGET', demands_key, unpack(listed)), {}, {}, {}
  local set_count, unset_count = 0, 0
  for i = 1, count do
    local others, demand = (totals[i] or 0) - earlier[i], new_demands[i]
    if demand and i >= first_claim then
      local claim = i - first_claim + 1
      if others + demand > caps[claim] then
        demand = math.min(demand, math.max(caps[claim] - others, capped_in_flight[claim]))
        new_demands[i] = demand
      end
    end
    local total = others + (demand or 0)
    if total <= 0 then
      if totals[i] then unset[unset_count + 1], unset_count = listed[i], unset_count + 1 end
    elseif demand ~= earlier[i] then
      texts[total] = texts[total] or format('%d', total)
      set[set_count + 1], set[set_count + 2], set_count = listed[i], texts[total], set_count + 2
    end
    totals[i] = demand and total
  end
  if set_count > 0 then redis.call('HSET', demands_key, unpack(set)) end
  if unset_count > 0 then redis.call('HDEL', demands_key, unpack(unset)) end
  if #new_names > 0 then
    redis.call('HSET', reports_key, replica, cmsgpack.pack({ new_names, new_demands }))
  else
    redis.call('HDEL', reports_key, replica)
  end
  return totals
end

redis.call('HSET', leases_key, id, cmsgpack.pack(mine))
redis.call('PEXPIRE', leases_key, last_expiry - now)
for _, replica in ipairs(lapsed) do
  replace_report(replica, {}, {})
  if replica ~= id then redis.call('HDEL', leases_key, replica) end
end
local totals, claims = replace_report(id, names, demands), { unpack(demands, first_claim) }
if lifetime == 0 then redis.call('HDEL', leases_key, id) end
for _, key in ipairs({ reports_key, demands_key }) do redis.call('PEXPIRE', key, last_expiry - now) end

-- A reply loses the fraction of a number.
for class = 1, TOP_CLASS do levels[class] = tostring(levels[class]) end
local price = tostring(math.exp(all.log_prices / math.max(all.prices, 1)))
return { mine[GRANTED], target, all.replicas, ceiling, my_headroom, my_reserved, levels, price, totals, claims, rates }
