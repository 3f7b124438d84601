-- Booked never rises above offered. A pool is a node or the licences; a GPU is a resource of 1.

-- The twin of Allocation.claims.
local function claims(allocation)
  local all = {}
  for _, share in ipairs(allocation.shares) do
    all[#all + 1] = { share.node, 'cpu', share.cpus }
    all[#all + 1] = { share.node, 'mem', share.memory }
    for _, index in ipairs(share.gpus or {}) do
      all[#all + 1] = { share.node, 'gpu/' .. int(index), 1 }
    end
    for _, gres in ipairs(share.gres or {}) do
      local kind = gres.type and gres.name .. ':' .. gres.type or gres.name
      all[#all + 1] = { share.node, 'gres/' .. kind, gres.count }
    end
  end
  for _, license in ipairs(allocation.licenses or {}) do
    all[#all + 1] = { '@licenses', license[1], license[2] }
  end
  if allocation.burst_buffer then all[#all + 1] = { '@licenses', '@bb', allocation.burst_buffer } end
  return all
end

local function booked(pool)
  call.booked[pool] = call.booked[pool] or fetch(KEY.BOOKED, pool) or {}
  return call.booked[pool]
end

local function offered(pool)
  call.offered[pool] = call.offered[pool] or fetch(KEY.OFFERED, pool) or {}
  return call.offered[pool]
end

local function adjust(all, sign)
  spend(2 * #all)
  for _, claim in ipairs(all) do
    local pool, resource = booked(claim[1]), claim[2]
    local amount = (pool[resource] or 0) + sign * claim[3]
    pool[resource] = amount ~= 0 and amount or nil
  end
end

-- All or nothing.
local function book(allocation)
  local all = claims(allocation)
  adjust(all, 1)
  for _, claim in ipairs(all) do
    local pool, resource = claim[1], claim[2]
    if claim[3] > 0 and booked(pool)[resource] > (offered(pool)[resource] or 0) then
      adjust(all, -1)
      return false
    end
  end
  return true
end

local function unbook(allocation)
  adjust(claims(allocation), -1)
end
