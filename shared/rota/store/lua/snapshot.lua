-- Reading the state as events, a page at a time. Replaying the log over it makes it consistent.

local SECTIONS = {
  policy = { KEY.POLICY, function(_, clause) emit('policy', '"version":0,"put":[' .. clause .. ']') end },
  spent = { KEY.SPENT, function(key, spent) emit('usage', '"charge":' .. key .. ',"spent":' .. spent) end },
  nodes = { KEY.NODES, function(_, status) emit('node', '"status":' .. status) end },
  verdicts = { KEY.VERDICTS, function(shape, verdict)
    emit('verdict', '"shape":"' .. shape .. '","verdict":' .. verdict)
  end },
  terms = { KEY.TERMS, function(field, terms)
    local key, page = field:match('^(.*):(%d+)$')
    emit('terms', '"key":"' .. key .. '","page":' .. page .. ',"terms":' .. terms)
  end },
  jobs = { KEY.STATUS, function(id, status)
    emit('job', '"status":' .. status .. ',"spec":' .. redis.call('HGET', KEY.SPEC, id))
    if redis.call('EXISTS', KEY.FAILED .. id) == 1 then table.insert(call.failed, id) end
  end },
}

define('snapshot', 'no-writes', function(args)
  local key, describe = unpack(SECTIONS[args.section])
  local cursor, found = args.cursor, nil
  call.failed = {}
  repeat -- A few at a time, as any of them may be large.
    cursor, found = unpack(redis.call('HSCAN', key, cursor, 'COUNT', 4))
    for position = 1, #found, 2 do describe(found[position], found[position + 1]) end
    spend(3)
  until cursor == '0' or exhausted()
  if key == KEY.POLICY then emit('policy', '"version":' .. int(meta('policy_version'))) end
  return '{"cursor":"' .. cursor .. '","events":' .. list(call.events) .. ',"failed":' .. list(call.failed) .. '}'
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

-- The entries after `args.after`, each as its number, stamp, previous stamp and events.
define('read_log', 'no-writes', function(args)
  local entries, from = {}, int(args.after + 1)
  while #entries < args.most and not exhausted() do
    local found = redis.call('XRANGE', KEY.LOG, from, '+', 'COUNT', math.min(4, args.most - #entries))
    if #found == 0 then break end
    for _, entry in ipairs(found) do
      local row = entry[2]
      from = '(' .. entry[1]
      entries[#entries + 1] = '[' .. entry[1]:match('%d+') .. ',"' .. row[2] .. '","' .. row[4] .. '",' .. row[6] .. ']'
      spend(#row[6] / 100)
    end
  end
  return list(entries)
end)

define('read_site', 'no-writes', function()
  return '[' .. int(meta('site_version')) .. ',' .. (redis.call('GET', KEY.SITE) or '{}') .. ']'
end)
