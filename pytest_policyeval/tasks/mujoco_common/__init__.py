"""What every task with a MuJoCo model needs: warnings, poses and rendering."""
