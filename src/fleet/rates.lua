-- The rates' part of a tick: adds one replica's use to the buckets, and tells it of others' use.
-- docs/fleet.md has the format of the keys. Times are in milliseconds, and in the reply in microseconds.

local function exchange_rates(report, now, lifetime, has_losses)
  local buckets_key, changes_key, windows_key = KEYS[4], KEYS[5], KEYS[6]
  local cursor, page, members, has_gap, age, taken, known_missing, known_windows = cmsgpack.unpack(report)
  local format = string.format
  -- This is in the year 3084, and in microseconds it still fits an integer.
  local LAST_SCORE = 2 ^ 45
  -- A log of this many entries merges those that are within one of this many parts of the period.
  local WINDOW_ENTRIES = 64
  local PRUNED_AT_ONCE = 1024

  local function terms(member)
    local amount, nanos, burst = member:match('^.(%d+)/(%d+)/(%w+)')
    return amount + 0, nanos / 1e6, burst == 'rolling', tonumber(burst) or amount + 0
  end

  -- A window is a list of expiries and tokens, in turn. These two also return the sum of its tokens.
  local function shifted(window, by)
    local live, sum = {}, 0
    for i = 1, #window, 2 do
      if window[i] + by > now and window[i + 1] > 0 then
        live[#live + 1], live[#live + 2], sum = window[i] + by, window[i + 1], sum + window[i + 1]
      end
    end
    return live, sum
  end
  local function stored_window(member)
    local stored = redis.call('HGET', windows_key, member)
    return shifted(stored and cmsgpack.unpack(stored) or {}, 0)
  end
  local function window_reply(window, sum, token_time)
    local reply = { sum * token_time * 1000 }
    for i = 1, #window, 2 do reply[i + 1], reply[i + 2] = (window[i] - now) * 1000, window[i + 1] end
    return reply
  end
  local function add_to_window(window, tokens, period)
    local last = #window - 1
    if tokens > 0 and last >= 2 * WINDOW_ENTRIES
      and math.floor(window[last] * WINDOW_ENTRIES / period) == math.floor((now + period) * WINDOW_ENTRIES / period) then
      window[last], window[last + 1] = now + period, window[last + 1] + tokens
    elseif tokens > 0 then
      window[last + 2], window[last + 3] = now + period, tokens
    end
    for i = last + 1, 2, -2 do
      if tokens >= 0 then break end
      window[i], tokens = window[i] + tokens, window[i] + tokens
    end
    return shifted(window, 0)
  end

  -- This replica's use. A bucket's score is the time at which it will be full.

  local answers, scores, changed, latest = {}, {}, {}, now
  local stored_scores = #members > 0 and redis.call('ZMSCORE', buckets_key, unpack(members))
  for i, member in ipairs(members) do
    local amount, period, is_rolling, burst = terms(member)
    local stored, score, missing = stored_scores[i] and stored_scores[i] + 0
    -- If the record is lost or has missed a report, the bucket lacks at least what the replica knows of.
    local is_unsure = has_losses or has_gap[i] == 1 or not stored
    if is_rolling then
      local window, sum = add_to_window(stored_window(member), math.floor(taken[i] * amount / period + 0.5), period)
      local known, known_sum = shifted(known_windows[i], now)
      if is_unsure and known_sum > sum then window, sum = known, known_sum end
      redis.call('HSET', windows_key, member, cmsgpack.pack(window))
      score, missing = window[#window - 1] or now, sum * period / amount
      answers[i] = window_reply(window, sum, period / amount)
    else
      score = math.max(now - age[i], stored or 0) + taken[i]
      if is_unsure then score = math.max(score, now + known_missing[i]) end
      score = math.min(math.max(score, 0), LAST_SCORE)
      missing, answers[i] = score - now, { (score - now) * 1000 }
    end
    if score ~= stored then
      scores[#scores + 1], scores[#scores + 2] = format('%de-3', score * 1000), member
    end
    -- Others hear of a change about once in each quarter of what is left, and of none that a lease outlasts.
    local step = math.max((burst * period / amount - missing) / 4, lifetime)
    local before = is_rolling and score - taken[i] or stored
    local is_news = is_unsure or math.floor(score / step) ~= math.floor(before / step)
    if is_news and math.max(score, stored or 0) > now + lifetime then changed[#changed + 1] = member end
    latest = math.max(latest, score)
  end
  if #scores > 0 then redis.call('ZADD', buckets_key, unpack(scores)) end

  local full = redis.call('ZRANGE', buckets_key, '-inf', now - lifetime, 'BYSCORE', 'LIMIT', 0, PRUNED_AT_ONCE)
  if #full > 0 then
    redis.call('ZREM', buckets_key, unpack(full))
    redis.call('ZREM', changes_key, unpack(full))
    redis.call('HDEL', windows_key, unpack(full))
  end

  -- Others' use, in the order of its changes.

  local news, unseen = {}, redis.call('ZRANGE', changes_key, format('(%d', has_losses and 0 or cursor), '+inf',
    'BYSCORE', 'LIMIT', 0, page, 'WITHSCORES')
  local is_behind, names = #unseen == 2 * page, {}
  for i = 1, #unseen, 2 do names[#names + 1], cursor = unseen[i], unseen[i + 1] + 0 end
  for i, score in ipairs(#names > 0 and redis.call('ZMSCORE', buckets_key, unpack(names)) or {}) do
    local amount, period, is_rolling = terms(names[i])
    if not score then
      redis.call('ZREM', changes_key, names[i])
    elseif is_rolling then
      local window, sum = stored_window(names[i])
      news[#news + 1] = { names[i], window_reply(window, sum, period / amount) }
    else
      news[#news + 1] = { names[i], { (score - now) * 1000 } }
    end
  end

  if #changed > 0 then
    -- The numbers follow the clock, so that they go on rising after the key has been lost.
    local number, numbered = math.max(redis.call('ZRANGE', changes_key, -1, -1, 'WITHSCORES')[2] or 0, now * 1000), {}
    for i, member in ipairs(changed) do numbered[2 * i - 1], numbered[2 * i] = format('%d', number + i), member end
    redis.call('ZADD', changes_key, unpack(numbered))
    if not is_behind then cursor = number + #changed end
  end
  if #members > 0 then
    local expires_in = format('%d', latest - now + lifetime + 1)
    for _, key in ipairs({ buckets_key, changes_key, windows_key }) do
      for _, condition in ipairs({ 'NX', 'GT' }) do redis.call('PEXPIRE', key, expires_in, condition) end
    end
  end
  return { answers, news, cursor, is_behind and 1 or 0, has_losses and 1 or 0 }
end

