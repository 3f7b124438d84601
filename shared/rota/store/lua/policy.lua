-- Accounts, QOS and reservations. Only Python reads them.

define('revise', 'allow-oom', function(args)
  if recall(args.request) then return true end
  if meta('policy_version') ~= args.version then return false end
  local put, drop = {}, {}
  for position, key in ipairs(args.drop) do
    redis.call('HDEL', KEY.POLICY, key)
    drop[position] = cjson.encode(key)
  end
  for position, clause in ipairs(args.put) do
    redis.call('HSET', KEY.POLICY, clause[1], clause[2])
    put[position] = clause[2]
  end
  for _, charge in ipairs(args.forget) do
    redis.call('HDEL', KEY.SPENT, cjson.encode(charge))
    emit('usage', '"charge":' .. cjson.encode(charge))
  end
  local version = redis.call('HINCRBY', KEY.META, 'policy_version', 1)
  emit('policy', '"version":' .. int(version) .. ',"put":' .. list(put) .. ',"drop":' .. list(drop))
  void_older_plans()
  remember(args.request, args.answer)
  return true
end)
