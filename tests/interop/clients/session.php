<?php
// Usage: session.php HOST:PORT read|write|destroy. One request of a session; prints its visits.
[, $address, $action] = $argv;
ini_set('session.save_handler', 'memcached');
ini_set('session.save_path', $address);
session_id('visitor');
session_start() or exit(1);
if ($action === 'write') {
    $_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
}
$visits = $_SESSION['visits'] ?? 0;
($action === 'destroy' ? session_destroy() : session_write_close()) or exit(1);
echo $visits;
