<mujoco model="navigation">
  <option timestep="0.01" integrator="implicitfast"/>
  <statistic center="0 0 0" extent="5"/>
  <visual>
    <headlight ambient="0.4 0.4 0.4" diffuse="0.25 0.25 0.25" specular="0 0 0"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.55 0.7 0.88" rgb2="0.95 0.96 0.98" width="32" height="192"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.84 0.86 0.89" rgb2="0.78 0.8 0.84" width="128" height="128"/>
    <material name="tiles" texture="tiles" texrepeat="5 3"/>
  </asset>
  <default>
    <velocity kv="0.3" ctrlrange="-20 20" forcerange="-0.4 0.4"/>
    <default class="pillar">
      <geom type="cylinder" pos="0 0 0.2" size="0.2 0.2" rgba="0.9 0.5 0.15 1"/>
    </default>
    <default class="wheel">
      <joint axis="0 1 0" armature="0.002"/>
      <geom type="ellipsoid" size="0.05 0.02 0.05" mass="0.2" rgba="0.15 0.16 0.18 1"/>
    </default>
    <default class="caster">
      <geom type="sphere" size="0.02" mass="0.05" condim="1" priority="1" rgba="0.15 0.16 0.18 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 -2 4" dir="0.3 0.4 -1" directional="true" diffuse="0.5 0.5 0.5" specular="0 0 0"/>
    <camera name="above" pos="0 -3.3 4.1" xyaxes="1 0 0 0 0.78 0.61" fovy="42"/>
    <geom name="floor" type="plane" size="2.5 1.5 0.1" material="tiles"/>
    <body name="goal" mocap="true" pos="2 0 0">
      <site name="goal" type="cylinder" size="0.15 0.005" rgba="0.25 0.7 0.4 1"/>
    </body>
    <body name="pillar 1" mocap="true" pos="-1 0 0"><geom class="pillar"/></body>
    <body name="pillar 2" mocap="true" pos="0 0 0"><geom class="pillar"/></body>
    <body name="pillar 3" mocap="true" pos="1 0 0"><geom class="pillar"/></body>
    <body name="rover" pos="-2 0 0.05">
      <freejoint name="rover"/>
      <geom name="bumper" type="cylinder" pos="0 0 0.02" size="0.15 0.035" mass="2" rgba="0.15 0.4 0.75 1"/>
      <site name="nose" type="box" pos="0.08 0 0.055" size="0.06 0.025 0.005" rgba="1 1 1 1"/>
      <geom class="caster" pos="0.12 0 -0.029"/>
      <geom class="caster" pos="-0.12 0 -0.029"/>
      <body name="left wheel" pos="0 0.12 0" childclass="wheel"><joint name="left"/><geom/></body>
      <body name="right wheel" pos="0 -0.12 0" childclass="wheel"><joint name="right"/><geom/></body>
    </body>
  </worldbody>
  <actuator>
    <velocity name="left" joint="left"/>
    <velocity name="right" joint="right"/>
  </actuator>
  <sensor>
    <contact name="bumper" geom1="bumper" data="found"/>
  </sensor>
</mujoco>
