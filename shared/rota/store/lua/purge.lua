-- Forgetting jobs that ended more than MinJobAge ago. Their history is in the log by then.

local function purge(job)
  local id = int(job.id)
  use_parts(parts_of(spec_text(job)), -1)
  redis.call('HDEL', KEY.STATUS, id)
  redis.call('HDEL', KEY.SPEC, id)
  tally('jobs', -task_count(job.tasks))
  if job.array_id == job.id then
    redis.call('DEL', KEY.FAILED .. id)
  elseif job.array_id then
    if job.state ~= 'COMPLETED' then
      local ranges = cjson.encode(job.tasks)
      redis.call('APPEND', KEY.FAILED .. int(job.array_id), ',' .. ranges:sub(2, -2))
      emit('failed', '"array_id":' .. int(job.array_id) .. ',"tasks":' .. ranges)
    end
    pin(job.array_id, -1)
  end
  emit('purged', '"id":' .. id)
end

-- Returns whether more may be due.
define('purge', 'allow-oom', function(args)
  local age = meta('min_job_age_ms')
  if age == 0 then return false end
  local due = redis.call('ZRANGE', KEY.ENDED, '-inf', int(call.steady - age), 'BYSCORE', 'LIMIT', 0, args.limit)
  for _, id in ipairs(due) do
    -- A pinned job comes back here when its last pin goes.
    redis.call('ZREM', KEY.ENDED, id)
    if redis.call('HEXISTS', KEY.PINS, id) == 0 then purge(load_job(id)) end
  end
  return #due == args.limit
end)
