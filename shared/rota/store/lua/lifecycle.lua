-- A job's moves. Each one saves the record, and keeps bookings and indexes in step with it.

local MOST_NODE_FAILURES = 5 -- After that, the job may be their cause.
local ENDED_FROM_OUTSIDE = { TIMEOUT = true, NODE_FAIL = true, PREEMPTED = true }

-- Tell the next heartbeat of the job's first node that it has news.
local function post(job)
  redis.call('HSET', KEY.ON_NODE .. job.allocation.shares[1].node, int(job.id), int(job.version))
end

-- The allocation is already booked.
local function start(job, allocation, spec)
  move(job, 'RUNNING')
  set_dependency(job, nil)
  job.attempt = (job.attempt or 0) + 1
  job.allocation, job.started_at, job.detail = allocation, call.now, nil
  job.steps = { { id = 'batch', state = 'RUNNING', started_at = call.now } }
  for position = 2, #allocation.shares do
    redis.call('HSET', KEY.ON_NODE .. allocation.shares[position].node, int(job.id), 0)
  end
  post(job)
  tally('total:started', 1)
  save_job(job, spec)
end

local function conclude(job, state, at, spec)
  move(job, state)
  set_dependency(job, nil)
  job.ended_at = at
  redis.call('ZADD', KEY.ENDED, int(at), int(job.id))
  tally('total:' .. state:lower(), task_count(job.tasks))
  save_job(job, spec)
end

local ATTEMPT_FIELDS = {
  'allocation', 'started_at', 'ended_at', 'steps', 'signals', 'stop', 'exit_code', 'exit_signal',
  'reason', 'cancelled_by', 'preemption',
}

local function wait_again(job, restarted, detail)
  local where = job.allocation and ' on ' .. job.allocation.shares[1].node or ''
  local cause = job.detail and ' (' .. job.detail .. ')' or ''
  tell(job, restarted and 'requeued after ' .. job.state .. where .. cause or 'launch refused' .. where)
  move(job, 'PENDING')
  for _, field in ipairs(ATTEMPT_FIELDS) do job[field] = nil end
  job.restarts = (job.restarts or 0) + (restarted and 1 or 0)
  job.detail = detail
  redis.call('ZREM', KEY.ENDED, int(job.id))
  save_job(job, spec_text(job))
end

-- Ask the node to end the job. A cancellation overrides a requeue that is under way.
local function stop(job, outcome, immediate)
  if job.stop then
    job.version = job.version + 1
    outcome = outcome == 'CANCELLED' and outcome or job.stop.outcome
  else
    move(job, 'COMPLETING')
  end
  local before = job.stop or {}
  job.stop = { outcome = outcome, at = before.at or call.now, immediate = immediate or before.immediate }
  post(job)
  save_job(job)
end

-- The job's processes are gone, or its node is. `ending` is a store.nodes.Ending.
local function finish(job, ending)
  unbook(job.allocation)
  for _, share in ipairs(job.allocation.shares) do
    redis.call('HDEL', KEY.ON_NODE .. share.node, int(job.id))
  end
  if ending.state == 'PENDING' and not job.stop then return wait_again(job, false) end

  local state = job.stop and job.stop.outcome or ending.state
  -- A job that gives way within its grace time was preempted all the same.
  if job.preemption and not job.stop and state == 'FAILED' then state = 'PREEMPTED' end
  local at = math.max(job.started_at, math.min(ending.ended_at, call.now))
  for _, step in ipairs(job.steps) do
    step.state = (job.stop or ENDED_FROM_OUTSIDE[state]) and 'CANCELLED' or state
    step.ended_at, step.usage = at, ending.usage
    step.exit_code, step.exit_signal = ending.exit_code, ending.exit_signal
  end
  job.exit_code, job.exit_signal = ending.exit_code, ending.exit_signal
  if not job.stop and state ~= 'PREEMPTED' then job.reason, job.detail = ending.reason, ending.detail end
  local node_failed = job.stop and state == 'NODE_FAIL'
  job.stop, job.signals = nil, nil
  charge(job, at)
  conclude(job, state, at)

  if state == 'REQUEUED' or state == 'PREEMPTED' and job.preemption.requeue then
    wait_again(job, true)
  elseif node_failed and cjson.decode(spec_text(job)).requeue ~= false then
    job.node_failures = (job.node_failures or 0) + 1
    local suspect = job.node_failures > MOST_NODE_FAILURES
    if suspect then job.hold = 'JobHeldAdmin' end
    wait_again(job, true, suspect and 'its nodes failed too many times' or nil)
  end
end

-- One of the job's nodes is lost. If the script runs elsewhere, that node must end it first.
local function lose_node(job, node)
  if not job.stop then
    job.reason, job.detail = 'NodeDown', 'node ' .. node .. ' failed'
    stop(job, 'NODE_FAIL')
  end
  if job.allocation.shares[1].node == node then finish(job, { ended_at = call.now }) end
end
