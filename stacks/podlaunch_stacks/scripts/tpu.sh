# shellcheck shell=bash disable=SC2154
# Prepares a TPU VM. Follows common.sh, with LOGIN_USER, CHIPS, MOUNT, DISK_GB and MEMORY_GB set.

# Its device name differs between generations, so it is known by its size and by having no partitions.
find_data_disk() {
    local name size
    while read -r name size; do
        if ((size == DISK_GB << 30)) && [[ $(lsblk -nro NAME "$name" | wc -l) == 1 ]]; then
            data_disk=$name
            return 0
        fi
    done < <(lsblk -dnbpro NAME,SIZE)
    return 1
}

has_chips() {
    local devices
    devices=$(compgen -G "$root/dev/accel[0-9]*" || compgen -G "$root/dev/vfio/[0-9]*") || return 1
    (($(wc -l <<<"$devices") >= CHIPS))
}

# await_shutdown MARK: leaves the mark, which the job's agent watches for, once logind has been told to power off.
await_shutdown() {
    local manager=(org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager)
    until [[ $(busctl get-property "${manager[@]}" PreparingForShutdown) == "b true" ]]; do
        sleep 1
    done
    touch "$1"
    sleep infinity
}

# Google's notice of a preemption comes with the power-off itself, and systemd would end the job's session at once.
# A delay inhibitor makes logind wait, which gives the job the 30 s until the hard power-off for its last save.
delay_shutdown() {
    local folder=$root/etc/systemd/logind.conf.d script
    printf -v script '#!/bin/bash\n%s\nawait_shutdown %q\n' "$(declare -f await_shutdown)" "$state/shutting-down"
    install_command podlaunch-await-shutdown "$script" &&
        mkdir -p "$folder" &&
        # Of the files that set this, the last by name counts.
        printf '[Login]\nInhibitDelayMaxSec=30\n' >"$folder/zz-podlaunch.conf" &&
        systemctl kill --signal=SIGHUP systemd-logind &&
        { systemctl stop podlaunch-inhibit || true; } &&
        systemd-run --unit podlaunch-inhibit --property Restart=always --property RestartSec=5 \
            systemd-inhibit --what=shutdown --mode=delay --who=podlaunch --why="A job saves first" \
            "$root/usr/local/bin/podlaunch-await-shutdown"
}

begin
configure_system
delay_shutdown || warn "the shutdown could not be delayed, so a job gets no last save when this host is preempted"
echo always >"$root/sys/kernel/mm/transparent_hugepage/enabled" ||
    warn "huge pages could not be turned on, so the TPU runtime will start and stop slowly"
# Whoever made it first would own it, and the runtime would flood everyone else's logs.
mkdir -p "$root/tmp/tpu_logs"
chmod 1777 "$root/tmp/tpu_logs"

set_status "making the scratch space"
scratch=$root$MOUNT
mkdir -p "$scratch"
if ((MEMORY_GB)); then
    mountpoint -q "$scratch" || mount -t tmpfs -o "size=${MEMORY_GB}g" "$label" "$scratch"
elif ((DISK_GB)) && ! mount_own_disk "$scratch"; then
    wait_until 24 find_data_disk || fail "the scratch disk of $DISK_GB GB is not attached."
    refuse_used_disks "$data_disk"
    format_and_mount "$data_disk" "$scratch"
fi

set_status "waiting for the chips"
wait_until 24 has_chips || warn "fewer than $CHIPS TPU devices show under /dev"
finish "$scratch"
