-- Job records: loading, saving, what they keep alive, and splitting an array's.

local PART_GRACE_S = 300 -- An unused part outlives the submission that may be on its way.
local MOST_MOMENTS = 12

local function load_job(id)
  return fetch(KEY.STATUS, int(id))
end

-- One table for the whole call. A wide job's record is large, and each of its nodes reports on it.
local function shared_job(id)
  id = tonumber(id)
  call.jobs[id] = call.jobs[id] or load_job(id)
  return call.jobs[id]
end

local function spec_text(job)
  return redis.call('HGET', KEY.SPEC, int(job.id))
end

-- `spec` goes along when it is new, changed, or needed again by accounting.
local function save_job(job, spec)
  local status = cjson.encode(job)
  redis.call('HSET', KEY.STATUS, int(job.id), status)
  if spec then redis.call('HSET', KEY.SPEC, int(job.id), spec) end
  emit('job', '"status":' .. status .. (spec and ',"spec":' .. spec or ''))
end

local function tell(job, what)
  local story = { unpack(job.story or {}) } -- The records of a split array share theirs.
  story[#story + 1] = { at = call.now, what = what }
  if #story > MOST_MOMENTS then table.remove(story, 1) end
  job.story = story
end

local function move(job, state)
  assert(TRANSITIONS[job.state][state], 'no transition from ' .. job.state .. ' to ' .. state)
  job.state = state
  job.version = job.version + 1
end

local function next_job_id()
  return redis.call('HINCRBY', KEY.META, 'last_job_id', 1)
end

local function task_count(ranges)
  local count = 0
  for _, range in ipairs(ranges or {}) do
    count = count + math.floor((range[2] - range[1]) / range[3]) + 1
  end
  return math.max(count, 1)
end

-- A pinned record is not purged. Jobs pin those they wait for, and tasks their array's first record.
local function pin(id, change)
  if redis.call('HINCRBY', KEY.PINS, int(id), change) > 0 then return end
  redis.call('HDEL', KEY.PINS, int(id))
  local job = load_job(id)
  if job and ENDED[job.state] then
    redis.call('ZADD', KEY.ENDED, int(call.steady - math.max(call.now - job.ended_at, 0)), int(id))
  end
end

local function pin_parents(dependency, change)
  for _, term in ipairs(dependency and dependency.terms or {}) do
    if term.job then pin(term.job, change) end
  end
end

local function parents_exist(dependency)
  for _, term in ipairs(dependency and dependency.terms or {}) do
    if term.job and redis.call('HEXISTS', KEY.STATUS, int(term.job)) == 0 then return false end
  end
  return true
end

local function set_dependency(job, dependency)
  pin_parents(dependency, 1)
  pin_parents(job.dependency, -1)
  job.dependency = dependency
end

local function parts_of(spec)
  local decoded, names = cjson.decode(spec), {}
  for _, field in ipairs { 'script', 'environment', 'arguments' } do
    for _, digest in ipairs(decoded[field] or {}) do
      names[#names + 1] = int(decoded.owner.uid) .. ':' .. digest
    end
  end
  return names
end

local function use_parts(names, change)
  for _, name in ipairs(names) do
    local uses = redis.call('HINCRBY', KEY.PART_USES, name, change)
    if uses == 0 then
      redis.call('HDEL', KEY.PART_USES, name)
      redis.call('EXPIRE', KEY.PART .. name, PART_GRACE_S)
    elseif uses == change then
      redis.call('PERSIST', KEY.PART .. name)
    end
  end
end

-- Move some of a record's tasks to a new record, and return it. The caller saves both.
local function split_off(job, spec, taken, rest)
  local new = {}
  for field, value in pairs(job) do new[field] = value end
  new.id, new.tasks, job.tasks = next_job_id(), taken, rest
  pin(job.array_id, 1)
  pin_parents(new.dependency, 1)
  use_parts(parts_of(spec), 1)
  return new
end

-- The ranges without one index, or nil if it is not among them.
local function without_task(ranges, index)
  for position, range in ipairs(ranges) do
    local first, last, step = range[1], range[2], range[3]
    if first <= index and index <= last and (index - first) % step == 0 then
      local rest = {}
      for i = 1, position - 1 do rest[i] = ranges[i] end
      if first < index then rest[#rest + 1] = { first, index - step, step } end
      if index + step <= last then rest[#rest + 1] = { index + step, last, step } end
      for i = position + 1, #ranges do rest[#rest + 1] = ranges[i] end
      return rest
    end
  end
end

-- The record that a change is for, and its spec if that is new. Nil if tasks have left meanwhile.
local function apply_split(job, split)
  if not split then return job end
  if task_count(split.taken) + task_count(split.rest) ~= task_count(job.tasks) then return nil end
  local spec = spec_text(job)
  local new = split_off(job, spec, split.taken, split.rest)
  save_job(job)
  return new, spec
end
