-- Reading the state as events, a page at a time. Replaying the log over it makes it consistent.

local SECTIONS = {
  policy = { KEY.POLICY, function(_, clause) emit('policy', '"version":0,"put":[' .. clause .. ']') end },
  spent = { KEY.SPENT, function(key, spent) emit('usage', '"charge":' .. key .. ',"spent":' .. spent) end },
  nodes = { KEY.NODES, function(_, status) emit('node', '"status":' .. status) end },
  verdicts = { KEY.VERDICTS, function(shape, verdict)
    emit('verdict', '"shape":"' .. shape .. '","verdict":' .. verdict)
  end },
  jobs = { KEY.STATUS, function(id, status)
    emit('job', '"status":' .. status .. ',"spec":' .. redis.call('HGET', KEY.SPEC, id))
    local failed = redis.call('GET', KEY.FAILED .. id)
    if failed then emit('failed', '"array_id":' .. id .. ',"tasks":[' .. failed:sub(2) .. ']') end
  end },
}

define('snapshot', 'no-writes', function(args)
  local key, describe = unpack(SECTIONS[args.section])
  local cursor, found = unpack(redis.call('HSCAN', key, args.cursor, 'COUNT', 1000))
  for position = 1, #found, 2 do describe(found[position], found[position + 1]) end
  if key == KEY.POLICY then emit('policy', '"version":' .. int(meta('policy_version'))) end
  return '{"cursor":"' .. cursor .. '","events":' .. list(call.events) .. '}'
end)

-- Whole hashes at one entry of the log. A MULTI would be refused when memory is full.
define('hashes', 'no-writes', function(names)
  local hashes = {}
  for position, name in ipairs(names) do
    local flat, hash = redis.call('HGETALL', name), {}
    for at = 1, #flat, 2 do hash[flat[at]] = flat[at + 1] end
    hashes[position] = hash
  end
  return { seq = meta('seq'), jobs = meta('jobs'), hashes = hashes }
end)

define('read_site', 'no-writes', function()
  return '[' .. int(meta('site_version')) .. ',' .. (redis.call('GET', KEY.SITE) or '{}') .. ']'
end)
