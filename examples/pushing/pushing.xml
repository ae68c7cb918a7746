<mujoco model="pushing">
  <option timestep="0.005" integrator="implicitfast" cone="elliptic"/>
  <statistic center="0.05 0 0" extent="0.6"/>
  <visual>
    <headlight ambient="0.4 0.4 0.4" diffuse="0.25 0.25 0.25" specular="0 0 0"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.55 0.7 0.88" rgb2="0.95 0.96 0.98" width="32" height="192"/>
  </asset>
  <default>
    <geom friction="0.3"/>
    <velocity kv="40" ctrlrange="-0.2 0.2" forcerange="-10 10"/>
  </default>
  <worldbody>
    <light pos="0 -0.5 1" dir="0.3 0.4 -1" directional="true" diffuse="0.5 0.5 0.5" specular="0 0 0"/>
    <camera name="front" pos="0.04 -0.38 0.34" xyaxes="1 0 0 0 0.65 0.8" fovy="42"/>
    <geom name="table" type="box" pos="0.04 0.02 -0.02" size="0.28 0.18 0.02" rgba="0.85 0.78 0.66 1"/>
    <body name="goal" pos="0.2 0 0">
      <site type="cylinder" size="0.035 0.0005" rgba="0.25 0.7 0.4 1"/>
    </body>
    <body name="paddle" pos="0 0 0.015">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom name="blade" type="box" size="0.005 0.02 0.012" mass="0.3" friction="1" rgba="0.15 0.4 0.75 1"/>
      <geom name="handle" type="capsule" fromto="0 0 0.012 0 0 0.09" size="0.004" mass="0.2" rgba="0.35 0.38 0.42 1"/>
    </body>
    <body name="block" pos="0 0 0.015">
      <freejoint name="block"/>
      <geom name="block" type="box" size="0.02 0.02 0.015" mass="0.2" rgba="0.9 0.5 0.15 1"/>
    </body>
    <body name="glass" pos="0.08 0.085 0.035">
      <freejoint name="glass"/>
      <geom name="glass" type="cylinder" size="0.02 0.035" mass="0.1" rgba="0.55 0.8 0.9 0.75"/>
    </body>
  </worldbody>
  <actuator>
    <velocity name="x" joint="x"/>
    <velocity name="y" joint="y"/>
  </actuator>
</mujoco>
