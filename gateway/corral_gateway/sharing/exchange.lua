-- Applies one gateway's slot requests and quota updates in one atomic step, and publishes its message.
-- A gateway always states how much it holds, never a difference, so a lost or repeated call does no harm.
-- It registers anew with each connection, as its name and an epoch, which voids all that it stated before.
-- Two releases share these keys and channels during a rolling upgrade, so their names and formats are fixed.
local my_name, me, ttl = ARGV[1], ARGV[1] .. ARGV[2], tonumber(ARGV[3])
local counters, quotas = cjson.decode(ARGV[4]), cjson.decode(ARGV[5])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

redis.call('ZADD', 'corral:gateways', now + ttl, me)
redis.call('ZREMRANGEBYSCORE', 'corral:gateways', '-inf', now)
local peers, registered = {}, {[me] = true}
for _, gateway in ipairs(redis.call('ZRANGE', 'corral:gateways', 0, -1)) do
  local name = string.sub(gateway, 1, #my_name)
  if name ~= my_name then
    peers[#peers + 1], registered[gateway] = name, true
  elseif gateway < me then
    redis.call('ZREM', 'corral:gateways', gateway)
  elseif gateway > me then
    return redis.error_reply('this call was overtaken by a later connection')
  end
end

local function held_by_others(key)
  local total, fields = 0, redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    if not registered[fields[i]] then
      redis.call('HDEL', key, fields[i])
    elseif fields[i] ~= me then
      total = total + fields[i + 1]
    end
  end
  return total
end

local function set_count(key, count)
  if count > 0 then
    redis.call('HSET', key, me, count)
    redis.call('EXPIRE', key, 60)
  else
    redis.call('HDEL', key, me)
  end
end

local function queued_ahead(queue)
  local ahead = 0
  for _, gateway in ipairs(redis.call('ZRANGE', queue, 0, -1)) do
    if gateway == me then break end
    if registered[gateway] then ahead = ahead + 1 else redis.call('ZREM', queue, gateway) end
  end
  return ahead
end

-- Locks a server briefly for loading one model. Two gateways may choose it for two models at once, and the
-- second must hear of the first and choose again.
local function lock_for_load(server, name)
  local key = 'corral:loading:' .. server
  return redis.call('SET', key, name, 'NX', 'PX', 100) or redis.call('GET', key) == name
end

-- Grants slots. A free one is kept for each gateway that has waited longer.
local granted = {}
for i, counter in ipairs(counters) do
  local name, limit, held, requested, waits, loads_on = unpack(counter)
  local key, queue, given = 'corral:held:' .. name, 'corral:turns:' .. name, 0
  if requested > 0 then
    given = math.max(0, math.min(requested, limit - held - held_by_others(key) - queued_ahead(queue)))
  end
  if given > 0 and loads_on and not lock_for_load(loads_on, name) then given = 0 end
  set_count(key, held + given)
  if given > 0 or not (waits or requested > 0) then redis.call('ZREM', queue, me) end
  if waits or given < requested then
    redis.call('ZADD', queue, 'NX', now, me)
    redis.call('EXPIRE', queue, 60)
  end
  granted[i] = given
end

-- Admits requests against quotas, as in access/quota.py. A limit of 0 is none.
-- A key's free place is kept for each gateway whose oldest request has waited longer.
local balances = {}
for _, quota in ipairs(quotas) do
  local name, most_open, most_requests, most_tokens, open, owed, admissions, waited = unpack(quota)
  local key, open_key = 'corral:quota:' .. name, 'corral:open:' .. name
  local stored = redis.call('HMGET', key, 'requests', 'tokens', 'at')
  local minutes = math.max(0, now - (stored[3] or now)) / 60
  local requests = math.min(most_requests, (stored[1] or most_requests) + minutes * most_requests)
  local tokens = math.min(most_tokens, math.min(most_tokens, (stored[2] or most_tokens) + minutes * most_tokens) - owed)
  local queue = 'corral:turns-by-key:' .. name
  if waited and most_open > 0 then
    redis.call('ZADD', queue, now - waited, me)
    redis.call('EXPIRE', queue, 60)
  else
    redis.call('ZREM', queue, me)
  end
  local others = most_open > 0 and held_by_others(open_key) + queued_ahead(queue) or 0
  for _, reservation in ipairs(admissions) do
    local full = most_open > 0 and others + open >= most_open
    local admitted = not full
      and (most_requests == 0 or requests >= 1) and (most_tokens == 0 or tokens >= reservation)
    if admitted then open, requests, tokens = open + 1, requests - 1, tokens - reservation end
    if admitted and waited then redis.call('ZREM', queue, me) end
    balances[#balances + 1] = {admitted, requests, tokens, full}
  end
  set_count(open_key, open)
  redis.call('HSET', key, 'at', now)
  for field, pair in pairs({requests = {most_requests, requests}, tokens = {most_tokens, tokens}}) do
    if pair[1] > 0 then redis.call('HSET', key, field, pair[2]) else redis.call('HDEL', key, field) end
  end
  -- The key expires when its buckets are full again, which is the same as absent.
  local debt = most_tokens > 0 and math.ceil(60 * math.max(0, -tokens) / most_tokens) or 0
  redis.call('EXPIRE', key, 61 + math.min(debt, 1e7))
end

local given = table.concat(granted, ',')
for _, peer in ipairs(peers) do
  redis.call('PUBLISH', 'corral:news:' .. peer, my_name .. ' ' .. given .. ' ' .. ARGV[6])
end
return {#peers + 1, given, #balances > 0 and cjson.encode(balances) or '[]'}
