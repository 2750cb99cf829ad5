# sh jobs.sh QUEUE DIR...: runs one job after another, each in a new scope below every DIR.
queue=$1
shift
number=0
while :; do
    number=$((number + 1))
    scope=run-r$queue$(printf %05d $number).scope
    scopes=
    for dir; do scopes="$scopes $dir/$scope"; done
    mkdir $scopes
    (
        for dir in $scopes; do echo 0 >"$dir/cgroup.procs"; done
        exec JOB
    )
    rmdir $scopes
done
