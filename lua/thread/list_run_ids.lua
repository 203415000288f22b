-- Lists the runs of a thread that was imported, or stored by an earlier release.
-- uses: thread
open_thread(true)
run_even_when_full()
if thread then
  for _, run in ipairs(args.runs) do list_run_id(run[1] or NO_RUN_ID, run[2]) end
end
call('ZREM', NAMES, '\255u' .. args.id)
return reply('ok')
