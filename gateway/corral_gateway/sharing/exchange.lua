-- Everything that one gateway has to say and ask, in one atomic step.
-- A gateway always states how much it holds, never a difference, so a lost or repeated call does no harm.
-- It joins anew with each connection, as its name and a number, which voids all that it stated before.
local my_name, me, lifetime = ARGV[1], ARGV[1] .. ARGV[2], tonumber(ARGV[3])
local counters, quotas = cjson.decode(ARGV[4]), cjson.decode(ARGV[5])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

redis.call('ZADD', 'corral:gateways', now + lifetime, me)
redis.call('ZREMRANGEBYSCORE', 'corral:gateways', '-inf', now)
local peers, alive = {}, {[me] = true}
for _, gateway in ipairs(redis.call('ZRANGE', 'corral:gateways', 0, -1)) do
  local name = string.sub(gateway, 1, #my_name)
  if name ~= my_name then
    peers[#peers + 1], alive[gateway] = name, true
  elseif gateway < me then
    redis.call('ZREM', 'corral:gateways', gateway)
  elseif gateway > me then
    return redis.error_reply('this call was overtaken by a later connection')
  end
end

local function held_by_others(key)
  local total, fields = 0, redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    if not alive[fields[i]] then
      redis.call('HDEL', key, fields[i])
    elseif fields[i] ~= me then
      total = total + fields[i + 1]
    end
  end
  return total
end

local function hold(key, count)
  if count > 0 then
    redis.call('HSET', key, me, count)
    redis.call('EXPIRE', key, 60)
  else
    redis.call('HDEL', key, me)
  end
end

local function ahead_of_me(turns)
  local ahead = 0
  for _, gateway in ipairs(redis.call('ZRANGE', turns, 0, -1)) do
    if gateway == me then break end
    if alive[gateway] then ahead = ahead + 1 else redis.call('ZREM', turns, gateway) end
  end
  return ahead
end

-- Two gateways may choose one server for two models at once. The second must hear of the first, and choose again.
local function may_load(server, name)
  local key = 'corral:loading:' .. server
  return redis.call('SET', key, name, 'NX', 'PX', 100) or redis.call('GET', key) == name
end

-- Slots. A free one is kept for each gateway that has waited longer.
local granted = {}
for i, counter in ipairs(counters) do
  local name, limit, held, wanted, waits, loads_on = unpack(counter)
  local key, turns, given = 'corral:held:' .. name, 'corral:turns:' .. name, 0
  if wanted > 0 then
    given = math.max(0, math.min(wanted, limit - held - held_by_others(key) - ahead_of_me(turns)))
  end
  if given > 0 and loads_on and not may_load(loads_on, name) then given = 0 end
  hold(key, held + given)
  if given > 0 or not (waits or wanted > 0) then redis.call('ZREM', turns, me) end
  if waits or given < wanted then
    redis.call('ZADD', turns, 'NX', now, me)
    redis.call('EXPIRE', turns, 60)
  end
  granted[i] = given
end

-- Quotas, as in access/quota.py. A limit of 0 is none.
local balances = {}
for _, quota in ipairs(quotas) do
  local name, most_open, most_requests, most_tokens, open, owed, asks = unpack(quota)
  local key, open_key = 'corral:quota:' .. name, 'corral:open:' .. name
  local stored = redis.call('HMGET', key, 'requests', 'tokens', 'at')
  local minutes = math.max(0, now - (stored[3] or now)) / 60
  local requests = math.min(most_requests, (stored[1] or most_requests) + minutes * most_requests)
  local tokens = math.min(most_tokens, math.min(most_tokens, (stored[2] or most_tokens) + minutes * most_tokens) - owed)
  local others = most_open > 0 and held_by_others(open_key) or 0
  for _, ask in ipairs(asks) do
    local admitted = (most_open == 0 or others + open < most_open)
      and (most_requests == 0 or requests >= 1) and (most_tokens == 0 or tokens >= ask)
    if admitted then open, requests, tokens = open + 1, requests - 1, tokens - ask end
    balances[#balances + 1] = {admitted, requests, tokens}
  end
  hold(open_key, open)
  redis.call('HSET', key, 'at', now)
  for field, pair in pairs({requests = {most_requests, requests}, tokens = {most_tokens, tokens}}) do
    if pair[1] > 0 then redis.call('HSET', key, field, pair[2]) else redis.call('HDEL', key, field) end
  end
  -- By then it is full again, which is the same as absent.
  local debt = most_tokens > 0 and math.ceil(60 * math.max(0, -tokens) / most_tokens) or 0
  redis.call('EXPIRE', key, 61 + math.min(debt, 1e7))
end

local given = table.concat(granted, ',')
for _, peer in ipairs(peers) do
  redis.call('PUBLISH', 'corral:news:' .. peer, my_name .. ' ' .. given .. ' ' .. ARGV[6])
end
return {#peers + 1, given, #balances > 0 and cjson.encode(balances) or '[]'}
