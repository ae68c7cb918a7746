<mujoco model="puck">
  <option timestep="0.05"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <light pos="0 0 5" directional="true"/>
    <camera name="above" pos="0 -1.5 4" xyaxes="1 0 0 0 0.94 0.35"/>
    <geom name="table" type="box" size="2.3 1.1 0.02" pos="0 0 -0.02" rgba="0.85 0.87 0.9 1"/>
    <geom name="pillar" type="cylinder" size="0.25 0.15" pos="0 0 0.15" rgba="0.8 0.2 0.2 1"/>
    <geom name="target" type="cylinder" size="0.25 0.002" pos="1.3 0 0.002" rgba="0.2 0.7 0.35 1"/>
    <body name="puck" pos="0 0 0.04">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom name="puck" type="cylinder" size="0.1 0.04" mass="1" rgba="0.15 0.35 0.85 1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" gear="2" ctrlrange="-1 1"/>
    <motor joint="y" gear="2" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
